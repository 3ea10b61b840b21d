/** Installing, checking, pausing and removing the hook. overloop's own reports go to the output channel. */
import * as path from "node:path";
import * as vscode from "vscode";
import { agentName, CLAUDE, OTHER_AGENTS } from "./agents";
import type { Cli, HookCommand, Place } from "./cli";
import type { Install } from "./documents";
import { inert } from "./format";
import type { Log } from "./log";
import { chooseOne, chooseSome } from "./prompts";
import * as settings from "./settings";
import type { Store } from "./store";

const CLAUDE_USER: Place = { agent: CLAUDE };
const PAUSES = [
  { label: "30 minutes", duration: "30m" },
  { label: "2 hours", duration: "2h" },
  { label: "8 hours", duration: "8h" },
];

export function isPlugin(install: Install): boolean {
  return install.route === "plugin";
}

export function installName(install: Install): string {
  const route = isPlugin(install) ? ", as a plugin" : "";
  const reach = install.project ? `, in ${path.basename(install.project)} only` : "";
  return `${agentName(install.agent)}${route}${reach}`;
}

async function chooseInstalls(installs: readonly Install[]): Promise<Install[]> {
  const items = installs.map((install) => ({
    label: inert(installName(install)),
    detail: inert(install.path),
    picked: true,
    install,
  }));
  const chosen = await chooseSome("Uninstall overloop from", items);
  return chosen.map((item) => item.install);
}

/** Plugins are Claude Code's to manage. */
async function explainPluginRemoval({ path: file, project }: Install): Promise<void> {
  const scope = path.basename(file) === "settings.local.json" ? "local" : "project";
  const command = `claude plugin uninstall overloop${project ? ` --scope ${scope}` : ""}`;
  const message = "overloop is installed as a Claude Code plugin, which only Claude Code can remove.";
  const detail = `Run this in a terminal${project ? `, in ${inert(project)}` : ""}:\n${command}`;
  const choice = await vscode.window.showInformationMessage(message, { modal: true, detail }, "Copy Command");
  if (choice) await vscode.env.clipboard.writeText(command);
}

export class HookActions {
  constructor(
    private readonly cli: Cli,
    private readonly store: Store,
    private readonly log: Log,
  ) {}

  install(): Promise<void> {
    return this.run("install", [CLAUDE_USER]);
  }

  async installForAgent(): Promise<void> {
    const items = OTHER_AGENTS.map((agent) => ({ label: agentName(agent), agent }));
    const choice = await chooseOne("Add overloop to the user settings of", items);
    if (choice) await this.run("install", [{ agent: choice.agent }]);
  }

  /** Installs only where overloop already is. With no such place, the doctor says what else to do. */
  async repair(): Promise<void> {
    const places = (await this.installs()).filter((install) => !isPlugin(install));
    await (places.length > 0 ? this.run("install", places) : this.doctor());
  }

  /** Each folder may have an install of its own, or settings that turn off the user's. */
  doctor(): Promise<void> {
    const folders = settings.workspaceFolders().map((project) => ({ project }));
    return this.run("doctor", folders.length > 0 ? folders : [{}]);
  }

  async uninstall(): Promise<void> {
    const installs = await this.installs();
    if (installs.length === 0) return this.run("uninstall", [CLAUDE_USER]);
    const chosen = installs.length > 1 ? await chooseInstalls(installs) : installs;
    const places = chosen.filter((install) => !isPlugin(install));
    await this.run("uninstall", places);
    for (const plugin of chosen.filter(isPlugin)) await explainPluginRemoval(plugin);
  }

  async pause(): Promise<void> {
    const choice = await chooseOne("Pause overloop, in all sessions, for", PAUSES);
    if (choice) await this.cli.pause(choice.duration);
  }

  private async installs(): Promise<readonly Install[]> {
    await this.store.refresh();
    return this.store.state.snapshot?.setup.installs ?? [];
  }

  private async run(command: HookCommand, places: readonly Place[]): Promise<void> {
    for (const place of places) {
      const { code, stdout, stderr } = await vscode.window.withProgress(
        { location: vscode.ProgressLocation.Window, title: `overloop ${command}` },
        () => this.cli.hookCommand(command, place),
      );
      const forAgent = place.agent ? ` for ${agentName(place.agent)}` : "";
      const inFolder = place.project ? ` in ${place.project}` : "";
      const outcome = code === 0 ? "succeeded" : `failed with exit code ${code}`;
      this.log.write(`overloop ${command} ${outcome}${forAgent}${inFolder}:\n${stdout}${stderr}`);
      this.log.show();
    }
  }
}
