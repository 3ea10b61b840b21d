import * as vscode from "vscode";
import { callName } from "./calls";
import type { Cli } from "./cli";
import type { Incident } from "./documents";
import { tabName } from "./format";
import { type Log, messageOf } from "./log";
import type { Store } from "./store";

const SCHEME = "overloop-incident";
/** package.json gives the files of this folder a language, which turns on word wrap. */
const FOLDER = "overloop incidents";

/** The id picks the incident. The tab's title leaves out the outcome, so that it stays as the incident escalates. */
export function incidentUri({ id, tool, target, project, title }: Incident): vscode.Uri {
  const name = tabName(tool ? `Loop: ${callName(tool, target, project)}` : title);
  return vscode.Uri.from({ scheme: SCHEME, path: `/${FOLDER}/${name || id}`, query: id });
}

/** A command gets an incident's row from the view, and its URI from an editor. */
export function incidentId(given: Incident | vscode.Uri): string {
  return given instanceof vscode.Uri ? given.query : given.id;
}

/** Shows `overloop incidents show` as a read-only document, and keeps open ones current. */
export function registerIncidentTexts(cli: Cli, store: Store, log: Log): vscode.Disposable {
  const changed = new vscode.EventEmitter<vscode.Uri>();
  const provider: vscode.TextDocumentContentProvider = {
    onDidChange: changed.event,
    provideTextDocumentContent: (uri) =>
      cli.showIncident(uri.query).catch((error: unknown) => {
        log.error(error);
        return `This incident cannot be shown: ${messageOf(error)}\n`;
      }),
  };
  return vscode.Disposable.from(
    changed,
    vscode.workspace.registerTextDocumentContentProvider(SCHEME, provider),
    store.onDidChange(({ snapshot }) => {
      for (const { uri } of vscode.workspace.textDocuments) {
        if (uri.scheme === SCHEME && snapshot?.incidents.some(({ id }) => id === uri.query)) changed.fire(uri);
      }
    }),
  );
}
