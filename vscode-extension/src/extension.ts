/** Wiring only. Data flows one way: overloop.pyz → Cli → Store → the status bar, the views and the notifier. */
import * as vscode from "vscode";
import { Cli } from "./cli";
import { registerCommands } from "./commands";
import { HaltNotifier } from "./haltNotifier";
import { IncidentsView } from "./incidentsView";
import { registerIncidentTexts } from "./incidentTexts";
import { Log } from "./log";
import { ReportPanel } from "./reportPanel";
import { SECTION } from "./settings";
import { registerSpillFiles } from "./spillFiles";
import { SpillsView } from "./spillsView";
import { StatusBar } from "./statusBar";
import { type State, Store } from "./store";

/** How often ages and "today" are redrawn. A redraw uses the last snapshot and starts no process. */
const TICK_MS = 60_000;

function onWindowFocus(listener: () => void): vscode.Disposable {
  let wasFocused = vscode.window.state.focused;
  // The event also fires when the person merely stops or starts typing.
  return vscode.window.onDidChangeWindowState(({ focused }) => {
    if (focused && !wasFocused) listener();
    wasFocused = focused;
  });
}

export function activate(context: vscode.ExtensionContext): void {
  const log = new Log();
  const cli = new Cli(context.extensionPath, log);
  const store = new Store(cli, log);
  const statusBar = new StatusBar();
  const spills = new SpillsView();
  const incidents = new IncidentsView();
  const halts = new HaltNotifier(log);
  const report = new ReportPanel(cli);
  const refresh = () => void store.refresh();

  function draw(state: State): void {
    const { kind, snapshot } = state;
    const allProjects = snapshot?.projects.length === 0;
    void vscode.commands.executeCommand("setContext", "overloop.state", kind);
    void vscode.commands.executeCommand("setContext", "overloop.wrongSetting", "key" in state ? state.key : "");
    statusBar.draw(state);
    spills.draw(snapshot?.spills ?? [], allProjects);
    incidents.draw(snapshot?.incidents ?? [], allProjects);
    if (snapshot) halts.check(snapshot);
  }

  const ticker = setInterval(() => {
    statusBar.draw(store.state);
    spills.tick();
    incidents.tick();
  }, TICK_MS);

  context.subscriptions.push(
    { dispose: () => clearInterval(ticker) },
    store,
    statusBar,
    spills,
    incidents,
    report,
    log,
    store.onDidChange(draw),
    registerSpillFiles(store),
    registerIncidentTexts(cli, store, log),
    ...registerCommands({ cli, store, log, spills, report }, context.extension.id),
    onWindowFocus(refresh),
    vscode.workspace.onDidChangeWorkspaceFolders(refresh),
    vscode.workspace.onDidChangeConfiguration((change) => {
      if (change.affectsConfiguration(`${SECTION}.pythonPath`)) cli.forgetPython();
      if (change.affectsConfiguration(SECTION)) refresh();
    }),
  );
  draw(store.state);
  refresh();
}
