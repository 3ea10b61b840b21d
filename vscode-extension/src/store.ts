import { isDeepStrictEqual } from "node:util";
import * as vscode from "vscode";
import type { Cli } from "./cli";
import type { Incident, Spill, Stats } from "./documents";
import { type Condition, conditionOf, type Setup } from "./health";
import { type Log, messageOf } from "./log";
import { NoPythonError } from "./python";
import * as settings from "./settings";
import { Watcher } from "./watcher";

/** overloop gives a pause's end in whole seconds. */
const PAUSE_MARGIN_MS = 1000;
/** Most of what turns the guards off, or on again, changes no file that is watched. So health is checked this often. */
const CHECK_MS = { focused: 20_000, unfocused: 5 * 60_000 };

export interface Snapshot {
  /** The folders it covers; empty for all projects. */
  readonly projects: readonly string[];
  readonly taken: Date;
  readonly stats: Stats;
  readonly setup: Setup;
  readonly spills: readonly Spill[];
  readonly incidents: readonly Incident[];
}

/** `kind` is also the context key `overloop.state`, which picks the welcome text in package.json. */
export type State =
  | { readonly kind: "loading"; readonly snapshot?: undefined }
  | { readonly kind: "noPython" | "failed"; readonly reason: string; readonly snapshot?: undefined }
  | { readonly kind: "wrongSetting"; readonly key: string; readonly reason: string; readonly snapshot?: undefined }
  | { readonly kind: Condition; readonly snapshot: Snapshot };

/** Holds what overloop last reported, and asks again when its data or its health changes. */
export class Store implements vscode.Disposable {
  private readonly emitter = new vscode.EventEmitter<State>();
  private readonly watcher = new Watcher(() => void this.refresh());
  private latest: Promise<void> = Promise.resolve();
  private queued = false;
  private disposed = false;
  private lastError: string | undefined;
  private timer: NodeJS.Timeout | undefined;
  private current: State = { kind: "loading" };

  readonly onDidChange = this.emitter.event;

  constructor(
    private readonly cli: Cli,
    private readonly log: Log,
  ) {}

  get state(): State {
    return this.current;
  }

  /** The state once the refreshes asked for so far have ended. */
  async settled(): Promise<State> {
    await this.latest;
    return this.current;
  }

  /** Refreshes run one at a time, and all requests made during one share the next. Never rejects. */
  refresh(): Promise<void> {
    if (!this.queued) {
      this.queued = true;
      this.latest = this.latest.then(async () => {
        this.queued = false;
        this.current = await this.load().catch((error: unknown) => this.failure(error));
        this.checkLater();
        this.emitter.fire(this.current);
      });
    }
    return this.latest;
  }

  dispose(): void {
    this.disposed = true;
    clearTimeout(this.timer);
    this.watcher.dispose();
    this.emitter.dispose();
  }

  private async load(): Promise<State> {
    const projects = settings.projects();
    const taken = new Date();
    let [stats, setup] = await this.statsAndSetup(projects);
    const settingsFiles = setup.installs.map((install) => install.path);
    if (!this.disposed && this.watcher.watch(stats.home, settingsFiles)) {
      [stats, setup] = await this.statsAndSetup(projects); // A change may have come before the watch began.
    }
    const [spills, incidents] = await Promise.all([this.cli.spills(projects), this.cli.incidents(projects)]);
    this.lastError = undefined;
    return { kind: conditionOf(setup), snapshot: { projects, taken, stats, setup, spills, incidents } };
  }

  /** `stats` sees a project's install only when it is given that project, so all projects take a second call. */
  private statsAndSetup(projects: readonly string[]): Promise<[Stats, Setup]> {
    const folders = settings.workspaceFolders();
    const stats = this.cli.stats(projects);
    return Promise.all([stats, projects.length === folders.length ? stats : this.cli.stats(folders)]);
  }

  private checkLater(): void {
    clearTimeout(this.timer);
    // A search for Python runs whatever has that name, so it is not repeated unasked.
    if (this.disposed || this.current.kind === "noPython") return;
    const until = this.current.snapshot?.setup.health.paused_until;
    const pauseLeft = until ? Math.max(until * 1000 - Date.now(), 0) + PAUSE_MARGIN_MS : Infinity;
    const wait = vscode.window.state.focused ? CHECK_MS.focused : CHECK_MS.unfocused;
    this.timer = setTimeout(() => void this.check(), Math.min(wait, pauseLeft));
  }

  /** Asks only for the set-up, and refreshes if that has changed. */
  private async check(): Promise<void> {
    const now = await this.cli.stats(settings.workspaceFolders()).catch(() => undefined);
    const known = this.current.snapshot?.setup;
    if (now && known && isDeepStrictEqual([now.installs, now.health], [known.installs, known.health])) {
      this.checkLater();
    } else {
      await this.refresh();
    }
  }

  private failure(error: unknown): State {
    const reason = messageOf(error);
    if (reason !== this.lastError) this.log.error(error);
    this.lastError = reason;
    if (error instanceof settings.SettingError) return { kind: "wrongSetting", key: error.key, reason };
    return { kind: error instanceof NoPythonError ? "noPython" : "failed", reason };
  }
}
