import { existsSync } from "node:fs";
import { homedir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";

export const SECTION = "overloop";

/** A setting has a value that cannot be used. */
export class SettingError extends Error {
  constructor(
    readonly key: string,
    problem: string,
  ) {
    super(`The setting ${SECTION}.${key} is wrong: ${problem}.`);
  }
}

function read(key: string): unknown {
  return vscode.workspace.getConfiguration(SECTION).get(key);
}

/** A path setting with `~` expanded, or undefined when it is empty. */
function pathSetting(key: string): string | undefined {
  const value = read(key) ?? "";
  if (typeof value !== "string") throw new SettingError(key, `it must be a string, not ${JSON.stringify(value)}`);
  return value.trim().replace(/^~(?=[\\/])/, () => homedir()) || undefined;
}

export function pythonPath(): string | undefined {
  const value = pathSetting("pythonPath");
  if (value && !path.isAbsolute(value) && path.basename(value) !== value) {
    throw new SettingError("pythonPath", `it must be an absolute path or a program name, not "${value}"`);
  }
  return value;
}

export function pyzPath(): string | undefined {
  const value = pathSetting("pyzPath");
  if (!value) return undefined;
  if (!path.isAbsolute(value)) throw new SettingError("pyzPath", `it must be an absolute path, not "${value}"`);
  if (!existsSync(value)) throw new SettingError("pyzPath", `${value} does not exist`);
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
