import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import * as path from "node:path";

/** The scripts run from vscode-extension/dist/e2e. */
export const EXTENSION = path.resolve(__dirname, "..", "..");
export const REPOSITORY = path.dirname(EXTENSION);

/** Linked into the sandbox's PATH, which holds nothing else, so the machine's own `claude` is out of reach. */
const SYSTEM_PROGRAMS = ["sh", "bash", "env"];

export function which(program: string): string {
  const found = (process.env.PATH ?? "").split(path.delimiter).map((folder) => path.join(folder, program));
  const file = found.find((candidate) => fs.existsSync(candidate));
  if (!file) throw new Error(`${program} is not on PATH`);
  return file;
}

export function readIfAny(file: string): string {
  return fs.existsSync(file) ? fs.readFileSync(file, "utf8") : "";
}

/** A scratch home with a project in it, and the only environment that the workbench and the hook see. */
export class Sandbox {
  readonly root = fs.realpathSync(fs.mkdtempSync(path.join(tmpdir(), "overloop-e2e-")));
  readonly home = this.folder("my home");
  readonly project = this.folder("my home/web shop");
  readonly data = path.join(this.home, ".overloop");
  readonly claudeSettings = path.join(this.home, ".claude", "settings.json");
  readonly python = execFileSync("python3", ["-c", "import sys; print(sys.executable)"], { encoding: "utf8" }).trim();
  private readonly bin = this.folder("bin");
  readonly env = { HOME: this.home, PATH: this.bin, SHELL: path.join(this.bin, "sh"), LANG: "C.UTF-8", TZ: noonZone() };

  constructor() {
    for (const program of SYSTEM_PROGRAMS) fs.symlinkSync(which(program), path.join(this.bin, program));
  }

  folder(name: string): string {
    const folder = path.join(this.root, name);
    fs.mkdirSync(folder, { recursive: true });
    return folder;
  }

  /** Puts a shell script on the sandbox's PATH, and returns its path. */
  script(name: string, body: string): string {
    const file = path.join(this.bin, name);
    fs.writeFileSync(file, `#!/bin/sh\n${body}\n`, { mode: 0o755 });
    return file;
  }

  /** The sandbox starts with no Python on its PATH. */
  providePython(name = "python3"): void {
    fs.symlinkSync(this.python, path.join(this.bin, name));
  }

  remove(): void {
    fs.rmSync(this.root, { recursive: true, force: true, maxRetries: 5 });
  }
}

/** A time zone in which it is now about noon, so that no run crosses midnight. */
function noonZone(): string {
  const hoursWest = new Date().getUTCHours() - 12;
  return `Etc/GMT${hoursWest < 0 ? "" : "+"}${hoursWest}`;
}
