/** Doctor and Uninstall, for each way in which overloop can be installed. */
import assert from "node:assert/strict";
import * as fs from "node:fs";
import * as path from "node:path";
import { readIfAny } from "../sandbox";
import { agent, chapter, log, sandbox, step, ui } from "../story";
import { eventually, shows } from "../workbench";

const projectSettings = path.join(sandbox.project, ".claude", "settings.local.json");
const sharedSettings = path.join(sandbox.project, ".claude", "settings.json");

async function doctorPasses(mention: RegExp): Promise<void> {
  const start = log().length;
  await ui.command("overloop: Run Doctor");
  await eventually(() => assert.match(log().slice(start), /overloop doctor (succeeded|failed)/));
  assert.match(log().slice(start), /overloop doctor succeeded/);
  assert.match(log().slice(start), mention);
}

chapter("installs");

step("uninstall removes the hook", async () => {
  await ui.command("overloop: Uninstall Hook");
  await shows(ui.status, /^overloop: not installed$/);
  assert.doesNotMatch(readIfAny(sandbox.claudeSettings), /overloop/);
});

step("a hook installed for this project alone is seen, even when all projects are shown", async () => {
  agent.overloop(["install", "--project"]);
  assert.match(readIfAny(projectSettings), /overloop/);
  await ui.configure({ "overloop.allProjects": true });
  await shows(ui.view("Incidents"), /all projects/);
  await shows(ui.status, /^0 loops · 0 reads · 0 trims$/);
  await ui.tooltip(ui.status, /Installed for Claude Code, in web shop only\./);
});

step("doctor and uninstall find the project's install", async () => {
  await doctorPasses(/settings\.local\.json/);
  await ui.command("overloop: Uninstall Hook");
  await shows(ui.status, /^overloop: not installed$/);
  assert.doesNotMatch(readIfAny(projectSettings), /overloop/);
});

step("with several installs, uninstall removes those that the person leaves ticked", async () => {
  agent.overloop(["install"]);
  agent.overloop(["install", "--project"]);
  await ui.command("overloop: Uninstall Hook");
  await ui.pick("in web shop only");
  await ui.press("OK");
  await eventually(() => assert.doesNotMatch(readIfAny(sandbox.claudeSettings), /overloop/));
  assert.match(readIfAny(projectSettings), /overloop/);
  agent.overloop(["uninstall", "--project"]);
  await shows(ui.status, /^overloop: not installed$/);
});

step("uninstall says what to do about a settings file that it cannot read", async () => {
  agent.overloop(["install", "--project"]);
  fs.renameSync(projectSettings, sharedSettings);
  const entries = readIfAny(sharedSettings);
  fs.appendFileSync(sharedSettings, ",");
  const start = log().length;
  await ui.command("overloop: Uninstall Hook");
  await eventually(() => assert.match(log().slice(start), /not enough:\n.*web shop\/\.claude\/settings\.json/));
  assert.doesNotMatch(log().slice(start), /succeeded/);
  fs.writeFileSync(sharedSettings, entries);
});

step("repair and uninstall reach entries in the project's shared settings", async () => {
  fs.writeFileSync(sharedSettings, readIfAny(sharedSettings).replace('"PreToolUse"', '"Notification"'));
  await ui.command("overloop: Repair Hook");
  await eventually(() => assert.match(readIfAny(sharedSettings), /"PreToolUse"/));
  await shows(ui.status, /^0 loops · 0 reads · 0 trims$/);
  fs.copyFileSync(sharedSettings, projectSettings);
  await ui.command("overloop: Uninstall Hook");
  await shows(ui.status, /^overloop: not installed$/);
  assert.doesNotMatch(readIfAny(sharedSettings) + readIfAny(projectSettings), /overloop/);
});

step("the plugin counts as an install, and uninstall says how to remove it", async () => {
  sandbox.providePlugin();
  await ui.command("overloop: Refresh");
  await shows(ui.status, /^0 loops · 0 reads · 0 trims$/);
  await ui.tooltip(ui.status, /Installed for Claude Code, as a plugin\./);
  await doctorPasses(/plugin/);
  const before = readIfAny(sandbox.claudeSettings);
  await ui.command("overloop: Uninstall Hook");
  await shows(ui.dialog, /claude plugin uninstall overloop/);
  await ui.press("Copy Command", ui.dialog);
  await eventually(async () => assert.equal(await ui.clipboard(), "claude plugin uninstall overloop"));
  assert.equal(readIfAny(sandbox.claudeSettings), before);
});

step("a plugin that is turned on but missing shows as a warning", async () => {
  fs.rmSync(path.join(sandbox.home, ".claude", "plugins"), { recursive: true });
  await ui.command("overloop: Refresh");
  await shows(ui.statusWarning, /^overloop: cannot run$/);
  await ui.tooltip(ui.status, /plugin.*Run Doctor/);
});
