import { type ChildProcess, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { networkInterfaces } from "node:os";
import * as path from "node:path";
import { writeMacExtension } from "./mac";
import { EXTENSION, readIfAny, REPOSITORY, type Sandbox } from "./sandbox";

const PREFIX = path.join(REPOSITORY, ".tools", "code-server");
/** The prefix's own `code-server` wrapper splits arguments at spaces. */
const NODE = path.join(PREFIX, "bin", "node");
const ENTRY = path.join(PREFIX, "share", "code-server", "out", "node", "entry.js");
const { version } = JSON.parse(fs.readFileSync(path.join(EXTENSION, "package.json"), "utf8")) as { version: string };
const VSIX = path.join(REPOSITORY, "dist", `overloop-${version}.vsix`);

const QUIET_WORKBENCH = {
  "chat.disableAIFeatures": true,
  "extensions.autoCheckUpdates": false,
  "extensions.ignoreRecommendations": true,
  "files.autoSave": "off",
  "git.enabled": false,
  "telemetry.telemetryLevel": "off",
  "terminal.integrated.gpuAcceleration": "off",
  "workbench.editor.useModal": "off",
  "workbench.enableExperiments": false,
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "workbench.startupEditor": "none",
};

/** code-server with the packaged extension installed. */
export class Server {
  private readonly userData: string;
  private readonly extensions: string;
  private child: ChildProcess | undefined;
  readonly settingsFile: string;
  /** The copy that came out of the .vsix. */
  readonly pyz: string;

  constructor(private readonly sandbox: Sandbox) {
    this.userData = sandbox.folder("user-data");
    this.extensions = sandbox.folder("extensions");
    this.settingsFile = path.join(sandbox.folder("user-data/User"), "settings.json");
    this.pyz = path.join(this.extensions, `overloop.overloop-${version}`, "dist", "overloop.pyz");
    fs.writeFileSync(this.settingsFile, JSON.stringify(QUIET_WORKBENCH));
    writeMacExtension(sandbox.folder("extensions/test.mac-1.0.0"));
    execFileSync(NODE, [...this.arguments(), "--install-extension", VSIX], { env: this.env(), stdio: "pipe" });
  }

  /** Returns the address it listens on. */
  start(): Promise<string> {
    if (Object.keys(networkInterfaces()).some((name) => name !== "lo")) {
      throw new Error("the test workbench has no password, so start it through e2e/isolated.sh");
    }
    const flags = ["telemetry", "update-check", "proxy", "workspace-trust"].map((feature) => `--disable-${feature}`);
    const child = spawn(NODE, [...this.arguments(), "--auth", "none", "--bind-addr", "127.0.0.1:0", ...flags], {
      env: this.env(),
      detached: true,
      stdio: ["ignore", "pipe", "pipe"],
    });
    this.child = child;
    process.once("exit", () => this.kill());
    return new Promise((resolve, reject) => {
      let output = "";
      const listen = (chunk: Buffer) => {
        output += chunk.toString();
        const address = /listening on (http:\S+)\s/.exec(output)?.[1];
        if (address) resolve(address);
      };
      child.stdout.on("data", listen);
      child.stderr.on("data", listen);
      child.once("error", reject).once("exit", () => reject(new Error(`code-server ended early:\n${output}`)));
    });
  }

  /** The text of every log with this ending, such as the extension's output channel. */
  logs(ending: string): string {
    const folder = path.join(this.userData, "logs");
    const files = fs.readdirSync(folder, { recursive: true, encoding: "utf8" }).filter((name) => name.endsWith(ending));
    return files.sort().map((name) => readIfAny(path.join(folder, name))).join("");
  }

  async stop(): Promise<void> {
    const child = this.child;
    if (this.kill() && child) await once(child, "exit");
  }

  /** Ends the server's whole process group. Returns false if it was not running. */
  private kill(): boolean {
    const child = this.child;
    this.child = undefined;
    if (!child?.pid || child.exitCode !== null || child.signalCode !== null) return false;
    return process.kill(-child.pid, "SIGKILL");
  }

  private arguments(): string[] {
    return [ENTRY, "--user-data-dir", this.userData, "--extensions-dir", this.extensions];
  }

  private env(): NodeJS.ProcessEnv {
    // Without VSCODE_CLI the server asks a login shell for its environment, and gets the machine's PATH back.
    return { ...this.sandbox.env, EXTENSIONS_GALLERY: "{}", VSCODE_CLI: "1" };
  }
}
