import { type Stats, unwatchFile, watchFile } from "node:fs";
import * as path from "node:path";

/**
 * The ledger grows with every counted event, the two folders change on a deletion, and `lib` holds the hook.
 * The last two say whether the guards are on. `state` changes with every tool call, so it is left out.
 */
const WATCHED = ["ledger.jsonl", "spill", "incidents", "lib", "lib/overloop.py", "pause.json", "config.json"];
const STAT_INTERVAL_MS = 300;
const DEBOUNCE_MS = 100;

/**
 * Reports changes in overloop's data folder and in the files that register its hook, a burst at a time.
 *
 * It watches by `stat`, not by the system's change events: those need a folder that exists, end when it is
 * deleted, and do not cross network mounts.
 */
export class Watcher {
  private readonly files = new Set<string>();
  private timer: NodeJS.Timeout | undefined;

  constructor(private readonly onChange: () => void) {}

  /**
   * Returns true if one of the files was not being watched until now. A file stays watched when it no longer
   * registers the hook, since it may only be halfway through an edit.
   */
  watch(home: string, settingsFiles: readonly string[]): boolean {
    const known = this.files.size;
    for (const file of [...WATCHED.map((name) => path.join(home, name)), ...settingsFiles]) {
      if (!this.files.has(file)) watchFile(file, { interval: STAT_INTERVAL_MS, persistent: false }, this.changed);
      this.files.add(file);
    }
    return this.files.size > known;
  }

  dispose(): void {
    for (const file of this.files) unwatchFile(file, this.changed);
    clearTimeout(this.timer);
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
