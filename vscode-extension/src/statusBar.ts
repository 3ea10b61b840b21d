import * as vscode from "vscode";
import type { Counts } from "./documents";
import { compact, grouped, plural, sameDay } from "./format";
import type { Snapshot, State } from "./store";

const ROWS: readonly [string, keyof Counts][] = [
  ["Loops blocked", "loops_blocked"],
  ["Loop warnings", "loop_warnings"],
  ["Halts", "halts"],
  ["Reads blocked", "reads_blocked"],
  ["Outputs trimmed", "outputs_trimmed"],
  ["Tokens saved (estimate)", "tokens_saved_estimate"],
];

interface Look {
  readonly icon: string;
  readonly text: string;
  readonly tooltip: string | vscode.MarkdownString;
}

/** Holds only fixed words and numbers, so nothing in it needs escaping. */
function table({ stats, projects, taken }: Snapshot, installed: boolean): vscode.MarkdownString {
  // Any event since midnight would have brought a new snapshot, so an older one means none today.
  const today = sameDay(taken, new Date()) ? stats.today : undefined;
  const lines = [
    `**overloop**, ${projects.length > 0 ? "this workspace" : "all projects"}`,
    "",
    "| | &emsp;Today | &emsp;All time |",
    "|:--|--:|--:|",
    ...ROWS.map(([label, key]) => `| ${label} | ${grouped(today?.[key] ?? 0)} | ${grouped(stats.totals[key])} |`),
    ...(installed ? [] : ["", "The hook is not installed."]),
  ];
  return new vscode.MarkdownString(lines.join("\n"));
}

function look(state: State): Look {
  switch (state.kind) {
    case "loading":
      return { icon: "loading~spin", text: "overloop", tooltip: "overloop is starting." };
    case "noPython":
      return { icon: "warning", text: "overloop: no Python", tooltip: "overloop needs Python 3.9 or newer." };
    case "failed":
      return { icon: "warning", text: "overloop: error", tooltip: "overloop could not be run. Its log says why." };
    case "notInstalled":
      return { icon: "circle-slash", text: "overloop: not installed", tooltip: table(state.snapshot, false) };
    case "ready": {
      const totals = state.snapshot.stats.totals;
      const counts = [
        plural(totals.loops_blocked, "loop", compact),
        plural(totals.reads_blocked, "read", compact),
        plural(totals.outputs_trimmed, "trim", compact),
      ];
      return { icon: "shield", text: counts.join(" · "), tooltip: table(state.snapshot, true) };
    }
  }
}

export class StatusBar implements vscode.Disposable {
  private readonly item = vscode.window.createStatusBarItem("counts", vscode.StatusBarAlignment.Left);

  constructor() {
    this.item.name = "overloop";
    this.item.command = "overloop.spills.focus";
  }

  draw(state: State): void {
    const { icon, text, tooltip } = look(state);
    this.item.text = `$(${icon}) ${text}`;
    this.item.tooltip = tooltip;
    this.item.accessibilityInformation = { label: state.kind === "ready" ? `overloop: ${text}` : text, role: "button" };
    this.item.show();
  }

  dispose(): void {
    this.item.dispose();
  }
}
