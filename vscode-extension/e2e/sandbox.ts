import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import * as path from "node:path";

/** The scripts run from vscode-extension/dist/e2e. */
export const EXTENSION = path.resolve(__dirname, "..", "..");
export const REPOSITORY = path.dirname(EXTENSION);

/** Linked into the sandbox's PATH, which holds nothing else, so the machine's own `claude` is out of reach. */
const SYSTEM_PROGRAMS = ["sh", "bash", "env"];
const PLUGIN = "overloop@overloop";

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
    // `install --project` writes to the nearest repository, which must not be one outside the sandbox.
    fs.writeFileSync(path.join(this.folder("my home/web shop/.git"), "HEAD"), "ref: refs/heads/main\n");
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
  providePython(): void {
    this.link("python3", this.python);
  }

  /** Puts a link on the sandbox's PATH, in the place of whatever had that name, and returns its path. */
  link(name: string, target: string): string {
    const file = path.join(this.bin, name);
    fs.symlinkSync(target, `${file}.new`);
    fs.renameSync(`${file}.new`, file);
    return file;
  }

  /** Replaces overloop's own configuration. */
  configure(config: Record<string, unknown>): void {
    fs.writeFileSync(path.join(this.data, "config.json"), JSON.stringify(config));
  }

  /** Leaves what `claude plugin install overloop` leaves. */
  providePlugin(): void {
    const installPath = this.folder("my home/.claude/plugins/cache/overloop/overloop/1");
    const installed = { version: 2, plugins: { [PLUGIN]: [{ scope: "user", installPath, version: "1" }] } };
    fs.copyFileSync(path.join(REPOSITORY, "overloop.py"), path.join(installPath, "overloop.py"));
    fs.writeFileSync(path.join(this.home, ".claude", "plugins", "installed_plugins.json"), JSON.stringify(installed));
    fs.writeFileSync(this.claudeSettings, JSON.stringify({ enabledPlugins: { [PLUGIN]: true } }));
  }

  /** Removes overloop's data, and the agents' settings and history. */
  forgetAgents(): void {
    const folders = [".overloop", ".claude", ".codex", ".copilot"].map((name) => path.join(this.home, name));
    for (const folder of [...folders, path.join(this.project, ".claude")]) {
      fs.rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
    }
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
