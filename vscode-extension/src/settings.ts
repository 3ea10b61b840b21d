import { homedir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";

export const SECTION = "overloop";

function read(key: string): unknown {
  return vscode.workspace.getConfiguration(SECTION).get(key);
}

/** A path setting with `~` expanded, or undefined when it is empty. */
function pathSetting(key: string): string | undefined {
  const value = read(key) ?? "";
  if (typeof value !== "string") {
    throw new Error(`the setting ${SECTION}.${key} must be a string, not ${JSON.stringify(value)}`);
  }
  return value.trim().replace(/^~(?=[\\/])/, () => homedir()) || undefined;
}

export function pythonPath(): string | undefined {
  const value = pathSetting("pythonPath");
  if (value && !path.isAbsolute(value) && path.basename(value) !== value) {
    throw new Error(`the setting ${SECTION}.pythonPath must be an absolute path or a program name, not "${value}"`);
  }
  return value;
}

export function pyzPath(): string | undefined {
  const value = pathSetting("pyzPath");
  if (value && !path.isAbsolute(value)) {
    throw new Error(`the setting ${SECTION}.pyzPath must be an absolute path, not "${value}"`);
  }
  return value;
}

export function notifyOnHalt(): boolean {
  return read("notifyOnHalt") !== false;
}

export async function stopNotifyingOnHalt(): Promise<void> {
  await vscode.workspace.getConfiguration(SECTION).update("notifyOnHalt", false, vscode.ConfigurationTarget.Global);
}

export function workspaceFolders(): string[] {
  return (vscode.workspace.workspaceFolders ?? []).filter((f) => f.uri.scheme === "file").map((f) => f.uri.fsPath);
}

/** The folders to report on. An empty list means every project, as it does in a window with no folder. */
export function projects(): string[] {
  return read("allProjects") === true ? [] : workspaceFolders();
}
