import { type Stats, unwatchFile, watchFile } from "node:fs";
import * as path from "node:path";

/**
 * The ledger grows with every counted event, the two folders change on a deletion, and `lib` appears on install.
 * `state` changes with every tool call, so it is left out.
 */
const WATCHED = ["ledger.jsonl", "spill", "incidents", "lib"];
const STAT_INTERVAL_MS = 300;
const DEBOUNCE_MS = 100;

/**
 * Reports changes in overloop's data folder, a burst at a time.
 *
 * It watches by `stat`, not by the system's change events: those need a folder that exists, end when it is
 * deleted, and do not cross network mounts.
 */
export class Watcher {
  private home: string | undefined;
  private timer: NodeJS.Timeout | undefined;

  constructor(private readonly onChange: () => void) {}

  /** Returns true if `home` was not being watched until now. */
  watch(home: string): boolean {
    if (home === this.home) return false;
    this.dispose();
    this.home = home;
    for (const file of this.files()) watchFile(file, { interval: STAT_INTERVAL_MS, persistent: false }, this.changed);
    return true;
  }

  dispose(): void {
    for (const file of this.files()) unwatchFile(file, this.changed);
    clearTimeout(this.timer);
    this.home = this.timer = undefined;
  }

  private files(): string[] {
    const home = this.home;
    return home === undefined ? [] : WATCHED.map((name) => path.join(home, name));
  }

  private readonly changed = (now: Stats, before: Stats): void => {
    if (now.nlink === 0 && before.nlink === 0) return; // Node reports a missing file once, at the start.
    // Later changes do not restart the timer, or a busy agent would hold the update back for ever.
    this.timer ??= setTimeout(() => {
      this.timer = undefined;
      this.onChange();
    }, DEBOUNCE_MS);
  };
}
