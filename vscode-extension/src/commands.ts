import { homedir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";
import type { Cli, Expectation, HookCommand } from "./cli";
import type { Incident, Spill } from "./documents";
import type { Log } from "./log";
import * as settings from "./settings";
import * as spillActions from "./spillActions";
import { isSpill, type SpillNode } from "./spillsView";
import type { Store } from "./store";

/** A row's command gets the row, and the selection if the row is part of one. */
function selected(row: Spill, selection: readonly SpillNode[] | undefined): Spill[] {
  return (selection ?? [row]).filter(isSpill);
}

async function exportIncident(cli: Cli, incident: Incident, expect: Expectation): Promise<void> {
  const name = `${expect === "catch" ? "loop" : "wrong-block"}-${incident.id}.json`;
  const target = await vscode.window.showSaveDialog({
    title: expect === "catch" ? "Export as Regression Case" : "Export as Wrong Block",
    defaultUri: vscode.Uri.file(path.join(settings.workspaceFolders()[0] ?? homedir(), name)),
  });
  if (!target) return;
  if (target.scheme !== "file") {
    throw new Error(`cannot export to ${target.toString(true)}: choose a file on the machine where overloop runs`);
  }
  await cli.exportIncident(incident.id, expect, target.fsPath);
  // A case quotes commands and their output, so the person should see it before sharing it.
  await vscode.commands.executeCommand("vscode.open", target);
}

async function runHookCommand(cli: Cli, log: Log, command: HookCommand): Promise<void> {
  const { code, stdout, stderr } = await vscode.window.withProgress(
    { location: vscode.ProgressLocation.Window, title: `overloop ${command}` },
    () => cli.hookCommand(command),
  );
  log.write(`overloop ${command} ${code === 0 ? "succeeded" : `failed with exit code ${code}`}:\n${stdout}${stderr}`);
  log.show();
}

/** In a remote window the two paths are on the Remote tab only. */
async function openSettings(extensionId: string): Promise<void> {
  const command = vscode.env.remoteName ? "workbench.action.openRemoteSettings" : "workbench.action.openSettings";
  await vscode.commands.executeCommand(command, { query: `@ext:${extensionId}` });
}

export function registerCommands(cli: Cli, store: Store, log: Log, extensionId: string): vscode.Disposable[] {
  /** The person asked for this, so a failure brings the log forward. */
  function command(name: string, action: (...args: never[]) => unknown): vscode.Disposable {
    return vscode.commands.registerCommand(`overloop.${name}`, async (...args: never[]) => {
      try {
        await action(...args);
      } catch (error) {
        log.error(error);
        log.show();
      }
    });
  }
  const thenRefresh = (change: Promise<void>) => change.finally(() => store.refresh());

  return [
    command("install", () => thenRefresh(runHookCommand(cli, log, "install"))),
    command("uninstall", () => thenRefresh(runHookCommand(cli, log, "uninstall"))),
    command("doctor", () => runHookCommand(cli, log, "doctor")),
    command("refresh", () => store.refresh()),
    command("showLog", () => log.show()),
    command("openSettings", () => openSettings(extensionId)),
    command("copySpillPath", (row: Spill, rows?: SpillNode[]) => spillActions.copyPaths(selected(row, rows))),
    command("revealSpill", (row: Spill) => spillActions.reveal(row)),
    command("deleteSpill", (row: Spill, rows?: SpillNode[]) =>
      thenRefresh(spillActions.remove(cli, selected(row, rows))),
    ),
    command("pruneSpills", () => thenRefresh(spillActions.prune(cli))),
    command("exportRegression", (row: Incident) => exportIncident(cli, row, "catch")),
    command("exportWrongBlock", (row: Incident) => exportIncident(cli, row, "none")),
  ];
}
