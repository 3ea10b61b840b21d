import * as path from "node:path";
import * as vscode from "vscode";
import type { Cli } from "./cli";
import type { Spill } from "./documents";
import { inert, oneLine, plural } from "./format";

const FLASH_MS = 4000;

function flash(text: string): void {
  vscode.window.setStatusBarMessage(text, FLASH_MS);
}

async function confirmDeletion(question: string): Promise<boolean> {
  const detail = "An agent that is still working may want to read this output. Deleting it cannot be undone.";
  return (await vscode.window.showWarningMessage(question, { modal: true, detail }, "Delete")) === "Delete";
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
  const name = inert(oneLine(first.summary, 60));
  const what = spills.length > 1 ? plural(spills.length, "spill") : `the spill of "${name}"`;
  if (await confirmDeletion(`Delete ${what}?`)) await cli.deleteSpills(spills.map((spill) => spill.id));
}

export async function prune(cli: Cli): Promise<void> {
  const offer = async (label: string, detail: string, all: boolean) => {
    const count = await cli.pruneSpills({ all, dryRun: true });
    return { label, detail, all, count, description: plural(count, "spill") };
  };
  const offers = await Promise.all([
    offer("Old spills", "Those past overloop's limits of age and total size", false),
    offer("All spills", "Every saved output", true),
  ]);
  const choice = await vscode.window.showQuickPick(offers, { placeHolder: "Prune spills, in all projects" });
  if (!choice) return;
  if (choice.count === 0) {
    flash("No spills to prune");
  } else if (await confirmDeletion(`Delete ${choice.description} from all projects?`)) {
    flash(`Deleted ${plural(await cli.pruneSpills({ all: choice.all, dryRun: false }), "spill")}`);
  }
}
