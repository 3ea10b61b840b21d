import { isDeepStrictEqual } from "node:util";
import * as vscode from "vscode";

/** What matters most comes first in a label, since a narrow side bar cuts it shorter. The tooltip has the rest. */
export const LABEL_LENGTH = 48;

/** What the two views share: a tree drawn from a list, redrawn only when that would show. */
export abstract class ListView<Entry, Node> implements vscode.TreeDataProvider<Node>, vscode.Disposable {
  private readonly emitter = new vscode.EventEmitter<undefined>();
  protected readonly view: vscode.TreeView<Node>;
  protected entries: readonly Entry[] = [];

  readonly onDidChangeTreeData = this.emitter.event;

  constructor(id: string, canSelectMany: boolean) {
    this.view = vscode.window.createTreeView(id, { treeDataProvider: this, canSelectMany });
  }

  abstract getChildren(parent?: Node): Node[];
  abstract getTreeItem(node: Node): vscode.TreeItem;

  draw(entries: readonly Entry[], allProjects: boolean): void {
    this.view.description = allProjects ? "all projects" : "";
    if (!isDeepStrictEqual(entries, this.entries)) {
      this.entries = entries;
      this.emitter.fire(undefined);
    }
  }

  /** Brings the ages up to date. The workbench puts this off while the view is hidden. */
  tick(): void {
    if (this.entries.length > 0) this.emitter.fire(undefined);
  }

  dispose(): void {
    this.view.dispose();
    this.emitter.dispose();
  }
}

/** A row's click. The workbench runs `vscode.open` itself, so it works even while the tree is being redrawn. */
export function openCommand(uri: vscode.Uri): vscode.Command {
  return { command: "vscode.open", title: "Open", arguments: [uri] };
}
