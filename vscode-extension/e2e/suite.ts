/** One person's story in one workbench, from no Python to uninstalling. Each test goes on from the last. */
import assert from "node:assert/strict";
import * as fs from "node:fs";
import * as path from "node:path";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { buildLog } from "./agent";
import { readIfAny, REPOSITORY } from "./sandbox";
import { eventually, Session, shows, type Workbench } from "./workbench";

const MARKUP = "cc $(zap) [a](command:x) <b>**b**</b>";
/** MARKUP as it must be shown; the extension may break it with zero-width spaces. */
const LITERAL = /cc \$\u200b?\(zap\) \[a\]\u200b?\(command:x\) <b>\*\*b\*\*<\/b>/;

const session = new Session();
const { agent, sandbox, server } = session;
let ui: Workbench;
let failed = false;

const log = () => server.logs("-overloop.log");
const summaries = () => agent.spills().map((spill) => spill.summary);

function spillPath(summary: string): string {
  const spill = agent.spills().find((candidate) => candidate.summary.includes(summary));
  assert.ok(spill, `overloop lists no spill of "${summary}"`);
  return spill.path;
}

/** After a failure the later steps would only time out, so they are skipped. */
function step(name: string, body: () => Promise<void> | void): void {
  test(name, async (t) => {
    if (failed) {
      t.skip("an earlier step failed");
      return;
    }
    try {
      await body();
    } catch (error) {
      failed = true;
      const picture = path.join(REPOSITORY, "dist", "workbench-failure.png");
      console.log(`screenshot: ${picture}\n${log()}\n${server.logs("remoteexthost.log").slice(-1500)}`);
      await ui.page.screenshot({ path: picture });
      throw error;
    }
  });
}

async function assertNoNotifications(): Promise<void> {
  await ui.command("Notifications: Show Notifications");
  await shows(ui.notificationCenter, /no new notifications/i);
  await ui.command("Notifications: Hide Notifications");
}

before(async () => {
  // What a hostile clone would try: if either setting were honoured, "no Python" would never appear.
  const planted = sandbox.script("planted", `: > "${sandbox.root}/planted-ran"; exec "${sandbox.python}" "$@"`);
  const settings = { "overloop.pythonPath": planted, "overloop.pyzPath": planted };
  fs.mkdirSync(path.join(sandbox.project, ".vscode"));
  fs.writeFileSync(path.join(sandbox.project, ".vscode", "settings.json"), JSON.stringify(settings));
  ui = await session.open();
});

after(() => session.close());

step("with no Python, a click on the status item leads to the next step", async () => {
  await shows(ui.status, /^overloop: no Python$/);
  await ui.status.click();
  await shows(ui.welcome("Spills"), /needs Python 3\.9 or newer.*Set Python Path/);
  await eventually(() => assert.match(log(), /python3 was not found; python was not found; py was not found/));
  await ui.press("Set Python Path", ui.welcome("Spills"));
  await shows(ui.settingsEditor, /Overloop: Python Path/);
  await ui.command("View: Close All Editors");
});

step("an old Python is passed over for py -3", async () => {
  sandbox.script("python", "echo 3.8; echo /old/python");
  sandbox.script("py", `[ "$1" = -3 ] && shift && exec "${sandbox.python}" "$@"`);
  await ui.welcome("Spills").getByText("look again").click();
  await shows(ui.status, /^overloop: not installed$/);
  sandbox.providePython();
});

step("nothing is installed until the person asks", async () => {
  await shows(ui.welcome("Spills"), /hook is not installed/);
  assert.ok(!fs.existsSync(sandbox.claudeSettings));
  await ui.press("Install Hook", ui.welcome("Spills"));
  await shows(ui.status, /^0 loops · 0 reads · 0 trims$/);
  assert.match(readIfAny(sandbox.claudeSettings), /PreToolUse[^]*overloop/);
  await shows(ui.welcome("Spills"), /^No spills yet/);
  await shows(ui.welcome("Incidents"), /^No incidents yet/);
});

step("doctor reports in the output channel", async () => {
  await ui.command("overloop: Run Doctor");
  await eventually(() => assert.match(log(), /overloop doctor succeeded:\n./));
  await shows(ui.output, /\w/);
  await ui.command("View: Toggle Panel Visibility");
});

step("the counts follow the hook", async () => {
  agent.fail("npm test", 3);
  await shows(ui.status, /^1 loop · 0 reads · 0 trims$/);
  agent.reread("a.log");
  agent.reread("b.log");
  await shows(ui.status, /^1 loop · 2 reads · 0 trims$/);
  agent.succeed("npm run build", buildLog("first build ✓"));
  await shows(ui.status, /^1 loop · 2 reads · 1 trim$/);
});

step("the tooltip has today, all time and the saving; spills are grouped by day, newest first", async () => {
  agent.spillMany(["make yesterday"], 1);
  agent.succeed("cargo build", buildLog("second build"));
  const row = String.raw`\d+ KB · (just now|\d+ min ago)`;
  const today = `Today ?2 spills · \\d+ KB cargo build ?${row} npm run build ?${row}`;
  await shows(ui.rows("Spills"), new RegExp(`^${today} Yesterday ?1 spill · \\d+ KB$`));
  const stats = JSON.parse(agent.overloop(["stats", "--json"])) as { totals: { tokens_saved_estimate: number } };
  const saved = stats.totals.tokens_saved_estimate.toLocaleString("en-US");
  const table = String.raw`Today All time.*Outputs trimmed 2 3 Tokens saved \(estimate\) \S+ ${saved}`;
  await ui.tooltip(ui.status, new RegExp(table));
});

step("a spill opens with its text and refuses typing", async () => {
  await ui.rows("Spills", "npm run build").click();
  await shows(ui.editor, /^first build ✓ compiled src\/module_0\.ts/);
  await ui.focusEditor();
  await ui.page.keyboard.type("Z");
  await shows(ui.readOnlyNotice, /read-only/);
  assert.doesNotMatch(await ui.editor.innerText(), /Z/);
  await ui.page.keyboard.press("Control+End");
  await shows(ui.editor, /end of first build ✓/);
});

step("a spill's path can be copied, and its folder revealed", async () => {
  const file = spillPath("npm run build");
  await ui.contextMenu(ui.rows("Spills", "npm run build"), "Copy Path");
  await eventually(async () => assert.equal(await ui.clipboard(), file));
  await ui.contextMenu(ui.rows("Spills", "npm run build"), "Reveal in Folder");
  await shows(ui.terminal, new RegExp(`${path.basename(file)}.*[$#]`));
  await ui.terminal.click({ force: true });
  await ui.page.keyboard.type("pwd; echo listed\n");
  await shows(ui.terminal, /\.overloop\/spill listed/);
  await ui.command("View: Toggle Panel Visibility");
});

step("delete asks first, then deletes that spill only", async () => {
  const [kept, doomed] = [spillPath("npm run build"), spillPath("cargo build")];
  await ui.contextMenu(ui.rows("Spills", "npm run build"), "Delete");
  await ui.press("Cancel", ui.dialog);
  await ui.contextMenu(ui.rows("Spills", "cargo build"), "Delete");
  await shows(ui.dialog, /Delete the spill of ".*cargo build"\?/);
  await ui.press("Delete", ui.dialog);
  await ui.rows("Spills", "cargo build").waitFor({ state: "detached" });
  assert.deepEqual([fs.existsSync(kept), fs.existsSync(doomed)], [true, false]);
});

step("several selected spills are deleted together", async () => {
  agent.spillMany(["make one", "make two"]);
  await shows(ui.rows("Spills", "Today"), /3 spills/);
  await ui.rows("Spills", "make one").click();
  await ui.rows("Spills", "make two").click({ modifiers: ["Control"] });
  await ui.contextMenu(ui.rows("Spills", "make two"), "Delete");
  await shows(ui.dialog, /Delete 2 spills\?/);
  await ui.press("Delete", ui.dialog);
  await shows(ui.rows("Spills", "Today"), /1 spill /);
  assert.doesNotMatch(summaries().join(), /make one|make two/);
});

step("an incident opens, and exports as a regression case and as a wrong block", async () => {
  await shows(ui.rows("Incidents"), /npm test.*blocked/);
  await ui.rows("Incidents", "npm test").click();
  await shows(ui.editor, /npm test.*left-pad/);
  // `eval` replays a case: this loop is still caught, which the first expects and the second does not.
  for (const [entry, name, exitCode] of [["Regression Case", "loop", 0], ["Wrong Block", "wrong", 1]] as const) {
    const file = path.join(sandbox.project, `${name}.json`);
    await ui.contextMenu(ui.rows("Incidents", "npm test"), `Export as ${entry}`);
    await ui.saveAs(file);
    await shows(ui.activeTab, new RegExp(`^${name}\\.json`));
    assert.equal(agent.exitCode(["eval", file]), exitCode);
  }
});

step("nothing so far has raised a notification", assertNoNotifications);

step("a halt raises one notification, in which markup stays text", async () => {
  agent.another().fail(MARKUP, 6);
  await shows(ui.notifications, /^overloop halted the agent/);
  await shows(ui.notifications, LITERAL);
  assert.equal(await ui.markup(ui.notifications).count(), 0);
  await ui.command("Notifications: Show Notifications");
  await ui.press("Show Incident", ui.notificationCenter);
  await shows(ui.editor, LITERAL);
  agent.reread("c.log");
  await shows(ui.status, /3 reads/);
  await assertNoNotifications();
});

step("markup stays text in rows, tooltips, tabs and dialogs", async () => {
  agent.succeed(MARKUP, buildLog("marked up"));
  for (const view of ["Incidents", "Spills"] as const) {
    const row = ui.rows(view, "cc $(zap)");
    await shows(row, /cc \$\(zap\) \[a\]\(command:x\)/);
    assert.equal(await ui.markup(ui.label(row)).count(), 0);
    await ui.tooltip(row, LITERAL);
    assert.equal(await ui.markup(ui.hover).count(), 0);
  }
  await ui.rows("Spills", "cc $(zap)").click();
  await shows(ui.activeTab, /cc \$\u200b\(zap\) \[a\]\u200b\(command:x\)/);
  await ui.contextMenu(ui.rows("Spills", "cc $(zap)"), "Delete");
  await shows(ui.dialog, LITERAL);
  await ui.press("Cancel", ui.dialog);
});

step("a reload restores an open spill and does not announce an old halt", async () => {
  await ui.reload();
  await shows(ui.status, /3 reads/);
  await shows(ui.editor, /^marked up compiled/);
  await assertNoNotifications();
});

step("other projects stay out until the setting lets them in", async () => {
  const elsewhere = agent.another(sandbox.folder("my home/elsewhere"));
  elsewhere.succeed("go build ./...", buildLog("elsewhere"));
  elsewhere.fail("go test ./...", 6);
  agent.reread("d.log");
  await shows(ui.status, /4 reads · 6 trims$/);
  assert.equal(await ui.rows("Spills", "go build").count(), 0);
  await ui.configure({ "overloop.allProjects": true });
  await shows(ui.status, /4 reads · 7 trims$/);
  await ui.rows("Spills", "go build").waitFor();
  await shows(ui.rows("Incidents", "go test"), /halted/);
  await assertNoNotifications();
});

step("the halt notification can be turned off", async () => {
  agent.another().fail("tox", 6);
  await shows(ui.notifications, /tox/);
  await ui.command("Notifications: Show Notifications");
  await ui.press("Don't Show Again", ui.notificationCenter);
  await eventually(() => assert.match(readIfAny(server.settingsFile), /"overloop.notifyOnHalt": false/));
  agent.another().fail("nox", 6);
  await shows(ui.rows("Incidents", "nox"), /halted/);
  await assertNoNotifications();
});

step("no process starts while idle, or for tool calls that count for nothing", async () => {
  const calls = path.join(sandbox.root, "calls.log");
  const wrapper = sandbox.script("logged python", `echo "$5" >> "${calls}"; exec "${sandbox.python}" "$@"`);
  await ui.configure({ "overloop.pythonPath": wrapper });
  await ui.rows("Spills", "go build").waitFor({ state: "detached" });
  const started = readIfAny(calls);
  assert.match(started, /^stats$/m);
  agent.succeed("git status", "clean");
  await sleep(3000); // Ten rounds of the watcher. A slow machine can hide a fault here, but cannot invent one.
  assert.equal(readIfAny(calls), started);
});

step("bad settings and bad answers are explained in the log", async () => {
  const fake = (name: string, code: string) => {
    fs.writeFileSync(path.join(sandbox.root, name), code);
    return { "overloop.pyzPath": path.join(sandbox.root, name) };
  };
  const cases: [Record<string, string>, RegExp, RegExp][] = [
    [{ "overloop.pythonPath": "python" }, /no Python/, /python is Python 3\.8$/m],
    [{ "overloop.pythonPath": ".venv/bin/python" }, /error/, /pythonPath must be an absolute path or a program name/],
    [{ "overloop.pyzPath": "~/gone.pyz" }, /error/, /my home\/gone\.pyz does not exist/],
    [fake("newer.py", `print('{"version": 2}')`), /error/, /JSON version 2; this extension reads version 1/],
    [fake("short.py", `print('{"version": 1}')`), /error/, /stats\.home should be a string, but is missing/],
    [fake("prose.py", "print('hello')"), /error/, /did not print JSON: "hello/],
    [fake("crash.py", "raise SystemExit('no disk')"), /error/, /exited with code 1: no disk/],
  ];
  for (const [settings, status, reason] of cases) {
    await ui.configure(settings);
    await eventually(() => assert.match(log(), reason));
    await shows(ui.status, status);
  }
  await shows(ui.welcome("Spills"), /could not be run.*Show Log/);
  await ui.configure({});
  await shows(ui.status, /4 reads · 6 trims$/);
  await assertNoNotifications();
});

step("a 60 MB spill opens once the person agrees", async () => {
  agent.succeed("make huge", buildLog("huge build", 1_200_000));
  assert.ok(fs.statSync(spillPath("make huge")).size >= 60e6);
  await ui.rows("Spills", "make huge").click();
  await ui.press("Open Anyway", ui.largeFilePrompt);
  await shows(ui.editor, /^huge build compiled/);
  await ui.command("View: Close All Editors");
});

step("5,000 spills are listed, and the newest opens", async () => {
  const others = agent.spills().length;
  agent.spillMany(Array.from({ length: 5000 }, (_, i) => `make target${i}`));
  assert.equal(agent.spills().length, others + 5000);
  await shows(ui.rows("Spills", "Today"), /5,003 spills/);
  await ui.rows("Spills", "make target4999").click();
  await shows(ui.editor, /^make target4999 compiled/);
});

step("prune asks first, and takes the old spills or all of them", async () => {
  const total = agent.spills().length;
  agent.spillMany(["make ancient"], 400);
  await ui.command("overloop: Prune Spills");
  await ui.pick("All spills");
  await ui.press("Cancel", ui.dialog);
  await ui.command("overloop: Prune Spills");
  await ui.pick("Old spills");
  await shows(ui.dialog, /Delete 1 spill from all projects\?/);
  await ui.press("Delete", ui.dialog);
  await eventually(() => assert.equal(agent.spills().length, total));
  await ui.command("overloop: Prune Spills");
  await ui.pick("All spills");
  await ui.press("Delete", ui.dialog);
  await shows(ui.welcome("Spills"), /^No spills yet/);
  assert.deepEqual(summaries(), []);
});

step("a deleted data folder is a broken install, and a new one is watched again", async () => {
  assert.equal(readIfAny(path.join(sandbox.data, "errors.log")), "");
  fs.rmSync(sandbox.data, { recursive: true });
  await shows(ui.status, /^overloop: not installed$/);
  await ui.command("overloop: Run Doctor");
  await eventually(() => assert.match(log(), /overloop doctor failed with exit code 1:\n./));
  agent.overloop(["install"]);
  await shows(ui.status, /^0 loops · 0 reads · 0 trims$/);
  agent.another().fail("npm test", 3);
  await shows(ui.status, /^1 loop · 0 reads · 0 trims$/);
});

step("uninstall removes the hook", async () => {
  await ui.command("overloop: Uninstall Hook");
  await shows(ui.status, /^overloop: not installed$/);
  assert.doesNotMatch(readIfAny(sandbox.claudeSettings), /overloop/);
});

step("a hook installed for this project alone is seen, even when all projects are shown", async () => {
  agent.overloop(["install", "--project"]);
  await ui.configure({ "overloop.allProjects": true });
  await shows(ui.view("Incidents"), /all projects/);
  await shows(ui.status, /^1 loop · 0 reads · 0 trims$/);
});

step("the hook logged no error, and the workspace's settings ran nothing", () => {
  assert.equal(readIfAny(path.join(sandbox.data, "errors.log")), "");
  assert.ok(!fs.existsSync(path.join(sandbox.root, "planted-ran")));
});
