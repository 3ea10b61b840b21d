/** A newcomer's first minutes, from no Python to the first counts. */
import assert from "node:assert/strict";
import * as fs from "node:fs";
import * as path from "node:path";
import { buildLog } from "../agent";
import { TOGGLE_MAC } from "../mac";
import { readIfAny } from "../sandbox";
import { agent, assertNoNotifications, chapter, log, sandbox, step, ui } from "../story";
import { eventually, shows } from "../workbench";

chapter("start", { startsInstalled: false });

step("with no Python, a click on the status item leads to the next step", async () => {
  await shows(ui.status, /^overloop: no Python$/);
  await ui.status.click();
  await shows(ui.picks, /^Open Settings.*Try Again/);
  await ui.pick("Show Spills and Incidents");
  await shows(ui.welcome("Spills"), /needs Python 3\.9 or newer.*Set Python Path/);
  await eventually(() => assert.match(log(), /python3 was not found; python was not found; py was not found/));
  await ui.press("Set Python Path", ui.welcome("Spills"));
  await shows(ui.settingsEditor, /Overloop: Python Path/);
  await ui.command("View: Close All Editors");
});

step("on a Mac with no developer tools, the stub in /usr/bin is not run", async () => {
  // Here that file is a Python that works, so running it would end the warning.
  const stub = sandbox.link("python3", "/usr/bin/python3");
  assert.ok(fs.existsSync(stub), "this step needs /usr/bin/python3");
  await ui.command(TOGGLE_MAC);
  await ui.tooltip(ui.status, /python3 is only a stub/);
  await shows(ui.status, /^overloop: no Python$/);
  fs.rmSync(stub);
  await ui.command(TOGGLE_MAC);
  await ui.tooltip(ui.status, /python3 was not found/);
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
  await ui.status.click();
  await ui.pick("Install Hook");
  await shows(ui.status, /^0 loops · 0 reads · 0 trims$/);
  assert.match(readIfAny(sandbox.claudeSettings), /PreToolUse[^]*overloop/);
  await shows(ui.welcome("Spills"), /^No spills yet/);
  await shows(ui.welcome("Incidents"), /^No incidents yet/);
});

step("doctor reports in the output channel", async () => {
  await ui.command("overloop: Run Doctor");
  await eventually(() => assert.match(log(), /overloop doctor succeeded in .*web shop:\n./));
  await shows(ui.output, /\w/);
  await ui.command("View: Toggle Panel Visibility");
});

step("the counts follow the hook, and a loop counts once", async () => {
  agent.fail("npm test", 4);
  await shows(ui.status, /^1 loop · 0 reads · 0 trims$/);
  agent.reread("a.log");
  agent.reread("b.log");
  await shows(ui.status, /^1 loop · 2 reads · 0 trims$/);
  agent.succeed("npm run build", buildLog("first build ✓"));
  await shows(ui.status, /^1 loop · 2 reads · 1 trim$/);
});

step("the tooltip has today, all time, the saving and the install", async () => {
  agent.spillMany(["make yesterday"], 1);
  await shows(ui.status, /2 trims$/);
  const stats = JSON.parse(agent.overloop(["stats", "--json"])) as { totals: { tokens_kept_out_estimate: number } };
  const saved = stats.totals.tokens_kept_out_estimate.toLocaleString("en-US");
  const rows = String.raw`Loops caught 1 1 .*Outputs trimmed 1 2 Tokens kept out \(estimate\) \S+ ${saved} .*`;
  await ui.tooltip(ui.status, new RegExp(`Today All time ${rows} Installed for Claude Code\\.`));
});

step("a loss that overloop 0.1.0 recorded is not shown as one", async () => {
  const time = Math.floor(Date.now() / 1000);
  const row = { version: 1, time, session: "old", project: sandbox.project, guard: "dedup", reads_blocked: 1 };
  fs.appendFileSync(path.join(sandbox.data, "ledger.jsonl"), `${JSON.stringify({ ...row, chars_saved: -9e6 })}\n`);
  await shows(ui.status, /3 reads/);
  await ui.tooltip(ui.status, /Reads blocked 3 3 .*Tokens kept out \(estimate\) [\d,]+ [\d,]+ /);
});

step("nothing so far has raised a notification", assertNoNotifications);

step("the workspace's settings ran nothing", () => {
  assert.ok(!fs.existsSync(path.join(sandbox.root, "planted-ran")));
});
