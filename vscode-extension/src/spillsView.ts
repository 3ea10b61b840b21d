import * as vscode from "vscode";
import type { Spill } from "./documents";
import * as format from "./format";
import { LABEL_LENGTH, ListView, openCommand } from "./listView";
import { spillUri } from "./spillFiles";

const TOOL_ICONS = new Map([
  ["Bash", "terminal"],
  ["Grep", "search"],
  ["Glob", "files"],
  ["Read", "file"],
  ["WebFetch", "globe"],
]);

interface Day {
  readonly date: Date;
  readonly newest: boolean;
  readonly spills: Spill[];
}

export type SpillNode = Day | Spill;

export function isSpill(node: SpillNode): node is Spill {
  return "id" in node;
}

function byDay(spills: readonly Spill[]): Day[] {
  const days = new Map<string, Day>();
  for (const spill of spills) {
    const date = new Date(spill.time * 1000);
    const key = date.toDateString();
    const day = days.get(key) ?? { date, newest: days.size === 0, spills: [] };
    day.spills.push(spill);
    days.set(key, day);
  }
  return [...days.values()];
}

function dayItem({ date, newest, spills }: Day): vscode.TreeItem {
  const { Collapsed, Expanded } = vscode.TreeItemCollapsibleState;
  const item = new vscode.TreeItem(format.day(date, new Date()), newest ? Expanded : Collapsed);
  const bytes = spills.reduce((sum, spill) => sum + spill.bytes, 0);
  item.id = `day ${date.toDateString()}`;
  item.description = `${format.plural(spills.length, "spill")} · ${format.size(bytes)}`;
  return item;
}

function spillItem(spill: Spill): vscode.TreeItem {
  const label = format.oneLine(spill.summary || spill.tool, LABEL_LENGTH);
  const item = new vscode.TreeItem(label);
  item.id = spill.id;
  item.description = `${format.size(spill.bytes)} · ${format.age(spill.time, new Date())}`;
  item.accessibilityInformation = { label: `${label}, ${item.description}` };
  item.iconPath = new vscode.ThemeIcon(TOOL_ICONS.get(spill.tool) ?? "output");
  item.contextValue = "spill";
  item.command = openCommand(spillUri(spill));
  return item;
}

export class SpillsView extends ListView<Spill, SpillNode> {
  constructor() {
    super("overloop.spills", true);
  }

  getChildren(parent?: SpillNode): SpillNode[] {
    if (!parent) return byDay(this.entries);
    return isSpill(parent) ? [] : parent.spills;
  }

  getTreeItem(node: SpillNode): vscode.TreeItem {
    return isSpill(node) ? spillItem(node) : dayItem(node);
  }

  /** Tooltips are made on hover, since there may be thousands of rows. */
  resolveTreeItem(item: vscode.TreeItem, node: SpillNode): vscode.TreeItem {
    if (isSpill(node)) {
      const facts = `${node.tool} · ${format.size(node.bytes)} · ${format.moment(node.time)}`;
      item.tooltip = format.inert([node.summary, facts, node.project].join("\n"));
    }
    return item;
  }
}
