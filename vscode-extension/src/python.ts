import { existsSync, realpathSync } from "node:fs";
import * as path from "node:path";
import { messageOf } from "./log";
import { type Program, run } from "./process";
import { SettingError } from "./settings";

const OLDEST_MINOR = 9;
const PROBE = "import sys; print('%d.%d' % sys.version_info[:2]); print(sys.executable)";
const CANDIDATES: readonly Program[] = [
  { file: "python3", args: [] },
  { file: "python", args: [] },
  { file: "py", args: ["-3"] },
];
const MAC_STUB = "/usr/bin/python3";
const MAC_DEVELOPER_TOOLS = "/Library/Developer";

export class NoPythonError extends Error {
  constructor(reasons: readonly string[]) {
    super(`overloop needs Python 3.${OLDEST_MINOR} or newer, and found none: ${reasons.join("; ")}.`);
  }
}

/** On a Mac without the developer tools, running its own `python3` opens a dialog. Another may be later on PATH. */
function avoidingStub(file: string): string {
  if (process.platform !== "darwin" || existsSync(MAC_DEVELOPER_TOOLS) || !existsSync(MAC_STUB)) return file;
  const folders = (process.env.PATH ?? "").split(path.delimiter).filter((folder) => path.isAbsolute(folder));
  const found = folders.map((folder) => path.resolve(folder, file)).filter((each) => existsSync(each));
  const real = found.find((each) => realpathSync(each) !== realpathSync(MAC_STUB));
  if (found.length > 0 && !real) throw new Error(`${file} is only a stub that offers Apple's developer tools`);
  return real ?? file;
}

/** Returns the interpreter behind `program`, or throws the reason why it will not do. */
async function probe(program: Program, cwd: string): Promise<string> {
  const { code, stdout, stderr } = await run(program, ["-I", "-X", "utf8", "-c", PROBE], cwd);
  const [, major, minor, executable] = /^(\d+)\.(\d+)\r?\n(.+)/m.exec(stdout) ?? [];
  if (code !== 0 || !major || !minor || !executable) {
    const complaint = stderr.trim().split(/\r?\n/)[0] || `exit code ${code}`;
    throw new Error(`${program.file} did not answer as Python 3 (${complaint})`);
  }
  if (Number(major) !== 3 || Number(minor) < OLDEST_MINOR) {
    throw new Error(`${program.file} is Python ${major}.${minor}, which is older than 3.${OLDEST_MINOR}`);
  }
  return executable;
}

/**
 * Finds a Python. A configured one is the only one tried, and is run as given, since it may be a wrapper.
 * A discovered one is run by its real path, which saves a version manager's shim on every refresh.
 */
export async function findPython(configured: string | undefined, cwd: string): Promise<string> {
  if (configured) {
    try {
      const file = avoidingStub(configured);
      await probe({ file, args: [] }, cwd);
      return file;
    } catch (error) {
      throw new SettingError("pythonPath", messageOf(error));
    }
  }
  const reasons: string[] = [];
  for (const candidate of CANDIDATES) {
    try {
      return await probe({ ...candidate, file: avoidingStub(candidate.file) }, cwd);
    } catch (error) {
      reasons.push(messageOf(error));
    }
  }
  throw new NoPythonError(reasons);
}
