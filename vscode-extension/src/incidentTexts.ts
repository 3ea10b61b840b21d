import * as vscode from "vscode";
import type { Cli } from "./cli";
import type { Incident } from "./documents";
import { type Log, messageOf } from "./log";
import type { Store } from "./store";

const SCHEME = "overloop-incident";

/** Made of the id alone, so that an incident keeps its tab as it escalates. The ending turns on word wrap. */
export function incidentUri({ id }: Incident): vscode.Uri {
  return vscode.Uri.from({ scheme: SCHEME, path: `/${id}.overloop-incident`, query: id });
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
