import * as vscode from "vscode";
import { agentName, CLAUDE } from "./agents";
import type { Counts } from "./documents";
import { escaped, grouped, sameDay } from "./format";
import { installName, onePerPlace } from "./hookActions";
import { type Situation, situationOf } from "./situation";
import type { Snapshot, State } from "./store";

/** The rate at which overloop estimates tokens. */
const CHARS_PER_TOKEN = 4;
const ROWS: readonly [string, (counts: Counts) => number][] = [
  ["Loops caught", (counts) => counts.loops],
  ["Blocks overruled", (counts) => counts.overruled],
  ["Halts", (counts) => counts.halts],
  ["Reads blocked", (counts) => counts.reads_blocked],
  ["Outputs trimmed", (counts) => counts.outputs_trimmed],
  ["Tokens kept out (estimate)", (counts) => counts.tokens_kept_out_estimate],
  ["Tokens of notices (estimate)", (counts) => Math.floor(counts.notice_chars / CHARS_PER_TOKEN)],
];

/** The counts for today and all time, and each agent's part of all time unless all is Claude Code's. */
function table({ stats, projects, taken }: Snapshot): string {
  // Any event since midnight would have brought a new snapshot, so an older one means none today.
  const today = sameDay(taken, new Date()) ? stats.today : undefined;
  const used = [...stats.agents].filter(([, counts]) => Object.values(counts).some((count) => count > 0));
  used.sort(([a], [b]) => a.localeCompare(b));
  const agents = used.some(([agent]) => agent !== CLAUDE) ? used : [];
  const titles = ["Today", "All time", ...agents.map(([agent]) => escaped(agentName(agent)))];
  const columns = [today, stats.totals, ...agents.map(([, counts]) => counts)];
  const rows = [
    [projects.length > 0 ? "This workspace" : "All projects", ...titles.map((title) => `&emsp;${title}`)],
    [":--", ...titles.map(() => "--:")],
    ...ROWS.map(([label, count]) => [label, ...columns.map((counts) => grouped(counts ? count(counts) : 0))]),
  ];
  return rows.map((row) => `| ${row.join(" | ")} |`).join("\n");
}

function installed({ setup }: Snapshot): string {
  const names = onePerPlace(setup.installs).map(installName);
  return names.map((name) => `Installed for ${escaped(name)}.`).join("  \n");
}

function tooltip({ sentences, steps }: Situation, snapshot: Snapshot | undefined): vscode.MarkdownString {
  const paragraphs = [
    ...sentences.map(escaped),
    ...(snapshot ? [table(snapshot), installed(snapshot)] : []),
    steps.map(({ label, command }) => `[${label}](command:${command})`).join(" · "),
  ];
  const markdown = new vscode.MarkdownString(paragraphs.filter(Boolean).join("\n\n"));
  markdown.isTrusted = { enabledCommands: steps.map(({ command }) => command) };
  return markdown;
}

export class StatusBar implements vscode.Disposable {
  private readonly item = vscode.window.createStatusBarItem("counts", vscode.StatusBarAlignment.Left);

  constructor() {
    this.item.name = "overloop";
  }

  draw(state: State): void {
    const situation = situationOf(state);
    const { icon, text, isTrouble } = situation;
    const isReady = state.kind === "ready";
    const opensViews = isReady || state.kind === "loading";
    this.item.text = `$(${icon}) ${text}`;
    this.item.tooltip = tooltip(situation, state.snapshot);
    this.item.backgroundColor = isTrouble ? new vscode.ThemeColor("statusBarItem.warningBackground") : undefined;
    this.item.command = opensViews ? "overloop.spills.focus" : "overloop.offerNextSteps";
    this.item.accessibilityInformation = { label: isReady ? `overloop: ${text}` : text, role: "button" };
    this.item.show();
  }

  dispose(): void {
    this.item.dispose();
  }
}
