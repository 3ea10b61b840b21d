import * as fs from "node:fs/promises";
import { tmpdir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";
import type { Cli } from "./cli";
import { chooseOne } from "./prompts";
import * as settings from "./settings";

/** The page quotes transcripts, so it may style itself and do nothing else. */
const POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
/** Goes before the page's first byte, so that the policy holds whatever the page says. */
const PROLOGUE = `<!DOCTYPE html><meta http-equiv="Content-Security-Policy" content="${POLICY}">`;
const OPTIONS = { enableScripts: false, enableForms: false, enableFindWidget: true, localResourceRoots: [] };

interface Scope {
  readonly label: string;
  readonly projects: readonly string[];
}

async function chooseScope(): Promise<Scope | undefined> {
  const workspace = { label: "This workspace", projects: settings.workspaceFolders() };
  const all = { label: "All projects", projects: [] };
  if (workspace.projects.length === 0) return all;
  return chooseOne("Report on the past sessions of", [workspace, all]);
}

/** Shows the page of `overloop scan --html`. A new report takes the place of the last. */
export class ReportPanel implements vscode.Disposable {
  private panel: vscode.WebviewPanel | undefined;

  constructor(private readonly cli: Cli) {}

  async show(): Promise<void> {
    const scope = await chooseScope();
    if (!scope) return;
    const page = await vscode.window.withProgress(
      { location: vscode.ProgressLocation.Notification, title: "overloop is reading your sessions", cancellable: true },
      (_progress, token) => this.scan(scope.projects, token),
    );
    if (page === undefined) return;
    const panel = (this.panel ??= this.createPanel());
    panel.title = `overloop report: ${scope.label.toLowerCase()}`;
    panel.webview.html = PROLOGUE + page;
    panel.reveal();
  }

  dispose(): void {
    this.panel?.dispose();
  }

  private createPanel(): vscode.WebviewPanel {
    const panel = vscode.window.createWebviewPanel("overloop.report", "overloop", vscode.ViewColumn.Active, OPTIONS);
    panel.onDidDispose(() => (this.panel = undefined));
    return panel;
  }

  /** Returns the page, or nothing if the person cancelled. Its file lives only that long, in a private folder. */
  private async scan(projects: readonly string[], token: vscode.CancellationToken): Promise<string | undefined> {
    const abort = new AbortController();
    token.onCancellationRequested(() => abort.abort());
    const folder = await fs.mkdtemp(path.join(tmpdir(), "overloop-report-"));
    const file = path.join(folder, "report.html");
    try {
      await this.cli.writeReport(file, projects, abort.signal);
      return await fs.readFile(file, "utf8");
    } catch (error) {
      if (token.isCancellationRequested) return undefined;
      throw error;
    } finally {
      await fs.rm(folder, { recursive: true, force: true });
    }
  }
}
