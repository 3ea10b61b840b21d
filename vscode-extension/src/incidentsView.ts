import * as vscode from "vscode";
import type { Incident } from "./documents";
import * as format from "./format";
import { incidentUri } from "./incidentTexts";
import { LABEL_LENGTH, ListView, openCommand } from "./listView";

const ACTIONS = new Map([
  ["warn", { word: "warned", icon: "warning", color: "list.warningForeground" }],
  ["ask", { word: "asked", icon: "question", color: "list.warningForeground" }],
  ["deny", { word: "blocked", icon: "circle-slash", color: "list.warningForeground" }],
  ["halt", { word: "halted", icon: "stop-circle", color: "list.errorForeground" }],
]);

export class IncidentsView extends ListView<Incident, Incident> {
  constructor() {
    super("overloop.incidents", false);
  }

  getChildren(parent?: Incident): Incident[] {
    return parent ? [] : [...this.entries];
  }

  getTreeItem(incident: Incident): vscode.TreeItem {
    const { action, id, project, rule, summary, time } = incident;
    const { word, icon, color } = ACTIONS.get(action) ?? { word: action, icon: "info", color: "icon.foreground" };
    const label = format.oneLine(summary || rule, LABEL_LENGTH);
    const item = new vscode.TreeItem(label);
    item.id = id;
    item.description = `${word} · ${format.age(time, new Date())}`;
    item.accessibilityInformation = { label: `${label}, ${item.description}` };
    item.tooltip = format.inert([summary, `${word} by rule ${rule} · ${format.moment(time)}`, project].join("\n"));
    item.iconPath = new vscode.ThemeIcon(icon, new vscode.ThemeColor(color));
    item.contextValue = "incident";
    item.command = openCommand(incidentUri(incident));
    return item;
  }
}
