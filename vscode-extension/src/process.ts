import { execFile } from "node:child_process";

const TIMEOUT_SECONDS = 60;
/** A listing takes about 400 bytes for each spill. */
const MAX_OUTPUT_BYTES = 128 * 1024 * 1024;

export interface Program {
  readonly file: string;
  readonly args: readonly string[];
}

export interface Result {
  readonly code: number;
  readonly stdout: string;
  readonly stderr: string;
}

export class NotFoundError extends Error {}

/**
 * Runs a program with no shell. Rejects only if it did not start or did not finish.
 *
 * `cwd` must be outside the workspace: Windows looks for programs there, and pyenv picks its Python from there.
 * A run that the person can cancel, through `signal`, has no time limit.
 */
export function run(program: Program, args: readonly string[], cwd: string, signal?: AbortSignal): Promise<Result> {
  const timeout = signal ? 0 : TIMEOUT_SECONDS * 1000;
  const options = { cwd, timeout, signal, maxBuffer: MAX_OUTPUT_BYTES, windowsHide: true };
  return new Promise((resolve, reject) => {
    const child = execFile(program.file, [...program.args, ...args], options, (error, stdout, stderr) => {
      if (!error) {
        resolve({ code: 0, stdout, stderr });
      } else if (typeof error.code === "number") {
        resolve({ code: error.code, stdout, stderr });
      } else if (error.code === "ENOENT") {
        reject(new NotFoundError(`${program.file} was not found`));
      } else if (error.killed) {
        reject(new Error(`${program.file} did not finish within ${TIMEOUT_SECONDS} s`));
      } else {
        reject(new Error(`${program.file} could not be run: ${error.signal ?? error.message}`));
      }
    });
    child.stdin?.end();
  });
}
