import * as vscode from "vscode";
import type { Cli } from "./cli";
import type { Incident, Spill, Stats } from "./documents";
import { type Log, messageOf } from "./log";
import { NoPythonError } from "./python";
import * as settings from "./settings";
import { Watcher } from "./watcher";

export interface Snapshot {
  /** The folders it covers; empty for all projects. */
  readonly projects: readonly string[];
  readonly taken: Date;
  readonly stats: Stats;
  readonly spills: readonly Spill[];
  readonly incidents: readonly Incident[];
}

/** `kind` is also the context key `overloop.state`, which picks the welcome text in package.json. */
export type State =
  | { readonly kind: "loading" | "noPython" | "failed"; readonly snapshot?: undefined }
  | { readonly kind: "notInstalled" | "ready"; readonly snapshot: Snapshot };

/** Holds what overloop last reported, and asks again when its data changes. */
export class Store implements vscode.Disposable {
  private readonly emitter = new vscode.EventEmitter<State>();
  private readonly watcher = new Watcher(() => void this.refresh());
  private latest: Promise<void> = Promise.resolve();
  private queued = false;
  private disposed = false;
  private lastError: string | undefined;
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
        this.emitter.fire(this.current);
      });
    }
    return this.latest;
  }

  dispose(): void {
    this.disposed = true;
    this.watcher.dispose();
    this.emitter.dispose();
  }

  private async load(): Promise<State> {
    const projects = settings.projects();
    const taken = new Date();
    let stats = await this.cli.stats(projects);
    if (!this.disposed && this.watcher.watch(stats.home)) {
      stats = await this.cli.stats(projects); // An event may have come before the watch began.
    }
    const [spills, incidents, installed] = await Promise.all([
      this.cli.spills(projects),
      this.cli.incidents(projects),
      stats.installed || (projects.length === 0 && this.installedInWorkspace()),
    ]);
    this.lastError = undefined;
    return { kind: installed ? "ready" : "notInstalled", snapshot: { projects, taken, stats, spills, incidents } };
  }

  /** `stats` sees a hook installed with `--project` only when it is given that project. */
  private async installedInWorkspace(): Promise<boolean> {
    const folders = settings.workspaceFolders();
    return folders.length > 0 && (await this.cli.stats(folders)).installed;
  }

  private failure(error: unknown): State {
    if (messageOf(error) !== this.lastError) this.log.error(error);
    this.lastError = messageOf(error);
    return { kind: error instanceof NoPythonError ? "noPython" : "failed" };
  }
}
