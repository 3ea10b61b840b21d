/** The status item when the guards are not at work: a pause, a broken install, a wrong setting. */
import assert from "node:assert/strict";
import * as fs from "node:fs";
import * as path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { readIfAny } from "../sandbox";
import { agent, assertNoNotifications, chapter, log, sandbox, step, ui } from "../story";
import { eventually, shows } from "../workbench";

chapter("health");

step("a pause shows as a warning and lets a loop run, and a click offers to resume", async () => {
  await ui.tooltip(ui.status, /Pause/);
  await ui.hover.getByText("Pause", { exact: true }).click();
  await ui.pick("30 minutes");
  await shows(ui.statusWarning, /^overloop: paused until \d+:\d\d/);
  await shows(ui.welcome("Spills"), /is paused/);
  assert.equal(agent.another().fail("npm test", 3), 0);
  await ui.status.click();
  await shows(ui.picks, /^Resume/);
  await ui.pick("Resume");
  await shows(ui.status, /^0 loops/);
  assert.equal(await ui.statusWarning.count(), 0);
  assert.equal(agent.another().fail("npm test", 3), 1);
});

step("a pause made in a terminal shows, and so does its end", async () => {
  agent.overloop(["pause", "--for", "2h"]);
  await shows(ui.statusWarning, /paused/);
  agent.overloop(["pause", "--for", "8s"]);
  await shows(ui.status, /^1 loop/);
});

step("a setting that turns hooks off shows as a warning, with the reason", async () => {
  const before = readIfAny(sandbox.claudeSettings);
  const turnedOff = { ...(JSON.parse(before) as object), disableAllHooks: true };
  fs.writeFileSync(sandbox.claudeSettings, JSON.stringify(turnedOff));
  await shows(ui.statusWarning, /^overloop: needs attention$/);
  await ui.tooltip(ui.status, /disableAllHooks.*Run Doctor/);
  await ui.status.click();
  await ui.pick("Run Doctor");
  await eventually(() => assert.match(log(), /doctor failed with exit code 1[^]*disableAllHooks/));
  fs.writeFileSync(sandbox.claudeSettings, before);
  await shows(ui.status, /^1 loop/);
});

step("mode: off shows as a warning", async () => {
  sandbox.configure({ mode: "off" });
  await shows(ui.statusWarning, /^overloop: needs attention$/);
  await ui.tooltip(ui.status, /mode.*off/);
  sandbox.configure({});
  await shows(ui.status, /^1 loop/);
});

step("a hook whose Python is gone shows as a warning, and is repaired from the status item", async () => {
  const gone = path.join(sandbox.root, "removed", "python3");
  const entries = readIfAny(sandbox.claudeSettings).replace(/"command": "[^"]*"/g, `"command": "${gone}"`);
  fs.writeFileSync(sandbox.claudeSettings, entries);
  await shows(ui.statusWarning, /^overloop: cannot run$/);
  await ui.tooltip(ui.status, /removed\/python3/);
  await ui.status.click();
  await ui.pick("Repair Hook");
  await shows(ui.status, /^1 loop/);
  assert.ok(!readIfAny(sandbox.claudeSettings).includes(gone));
});

step("a deleted data folder is a broken install, and a new one is watched again", async () => {
  fs.rmSync(sandbox.data, { recursive: true });
  await shows(ui.statusWarning, /^overloop: cannot run$/);
  await ui.press("Repair Hook", ui.welcome("Spills"));
  await shows(ui.status, /^0 loops · 0 reads · 0 trims$/);
  agent.another().fail("npm test", 3);
  await shows(ui.status, /^1 loop · 0 reads · 0 trims$/);
});

step("no process starts while idle, or for tool calls that count for nothing", async () => {
  const calls = path.join(sandbox.root, "calls.log");
  const wrapper = sandbox.script("logged python", `echo "$5" >> "${calls}"; exec "${sandbox.python}" "$@"`);
  await ui.configure({ "overloop.pythonPath": wrapper });
  agent.reread("a.log");
  await shows(ui.status, /1 read /);
  await eventually(async () => {
    const earlier = readIfAny(calls);
    await sleep(2000);
    assert.equal(readIfAny(calls), earlier);
  });
  const started = readIfAny(calls);
  assert.match(started, /^stats$/m);
  agent.succeed("git status", "clean");
  await sleep(3000); // Ten rounds of the watcher. A slow machine can hide a fault here, but cannot invent one.
  assert.equal(readIfAny(calls), started);
});

step("a wrong pythonPath is named as such, and a click leads to the setting", async () => {
  await ui.configure({ "overloop.pythonPath": "/opt/gone/python3" });
  await shows(ui.statusWarning, /^overloop: wrong pythonPath$/);
  await ui.tooltip(ui.status, /overloop\.pythonPath is wrong: \/opt\/gone\/python3 was not found/);
  await shows(ui.welcome("Spills"), /^The setting overloop\.pythonPath is wrong/);
  await ui.status.click();
  await ui.pick("Open Settings");
  await shows(ui.settingsEditor, /Overloop: Python Path/);
  await ui.command("View: Close All Editors");
});

step("other bad settings and bad answers are explained in the log", async () => {
  const fake = (name: string, code: string) => {
    fs.writeFileSync(path.join(sandbox.root, name), code);
    return { "overloop.pyzPath": path.join(sandbox.root, name) };
  };
  const cases: [Record<string, string>, RegExp, RegExp][] = [
    [{ "overloop.pythonPath": sandbox.script("old", "echo 3.8; echo /old") }, /wrong pythonPath/, /old is Python 3\.8/],
    [{ "overloop.pythonPath": ".venv/bin/python" }, /wrong pythonPath/, /an absolute path or a program name/],
    [{ "overloop.pyzPath": "~/gone.pyz" }, /wrong pyzPath/, /my home\/gone\.pyz does not exist/],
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
  await shows(ui.status, /^1 loop/);
  await assertNoNotifications();
});
