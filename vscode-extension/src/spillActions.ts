import * as path from "node:path";
import * as vscode from "vscode";
import { callName } from "./calls";
import type { Cli } from "./cli";
import type { Spill } from "./documents";
import { inert, oneLine, plural } from "./format";
import { chooseOne } from "./prompts";

const FLASH_MS = 4000;

function flash(text: string): void {
  vscode.window.setStatusBarMessage(text, FLASH_MS);
}

async function confirmDeletion(question: string): Promise<boolean> {
  const detail = "An agent that is still working may want to read this output. Deleting it cannot be undone.";
  return (await vscode.window.showWarningMessage(question, { modal: true, detail }, "Delete")) === "Delete";
}

async function deleteSpills(cli: Cli, ids: readonly string[]): Promise<void> {
  const progress = { location: vscode.ProgressLocation.Window, title: `Deleting ${plural(ids.length, "spill")}` };
  const deleted = await vscode.window.withProgress(progress, () => cli.deleteSpills(ids));
  flash(`Deleted ${plural(deleted, "spill")}`);
}

export async function copyPaths(spills: readonly Spill[]): Promise<void> {
  await vscode.env.clipboard.writeText(spills.map((spill) => spill.path).join("\n"));
  flash(`Copied ${plural(spills.length, "path")}`);
}

/** A remote machine has no file manager to open, so there the folder opens in a terminal. */
export async function reveal(spill: Spill): Promise<void> {
  if (vscode.env.remoteName) {
    const message = `The spill is ${path.basename(spill.path)}`;
    vscode.window.createTerminal({ name: "overloop spills", cwd: path.dirname(spill.path), message }).show();
  } else {
    await vscode.commands.executeCommand("revealFileInOS", vscode.Uri.file(spill.path));
  }
}

export async function remove(cli: Cli, spills: readonly Spill[]): Promise<void> {
  const [first] = spills;
  if (!first) return;
  const name = inert(oneLine(callName(first.tool, first.summary, first.project), 60));
  const what = spills.length > 1 ? plural(spills.length, "spill") : `the spill of "${name}"`;
  if (await confirmDeletion(`Delete ${what}?`)) await deleteSpills(cli, spills.map((spill) => spill.id));
}

/** Deletes the very spills that were counted in the question, and none that came while it was open. */
export async function prune(cli: Cli): Promise<void> {
  const offer = async (label: string, detail: string, all: boolean) => {
    const ids = await cli.prunableSpills({ all });
    return { label, detail, ids, description: plural(ids.length, "spill") };
  };
  const offers = await Promise.all([
    offer("Old spills", "Those past overloop's limits of age and total size", false),
    offer("All spills", "Every saved output", true),
  ]);
  const choice = await chooseOne("Prune spills, in all projects", offers);
  if (!choice) return;
  if (choice.ids.length === 0) {
    flash("No spills to prune");
  } else if (await confirmDeletion(`Delete ${choice.description} from all projects?`)) {
    await deleteSpills(cli, choice.ids);
  }
}
