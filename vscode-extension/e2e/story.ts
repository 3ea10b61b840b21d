/** Chapters share one workbench. Each begins afresh, and within it each step goes on from the last. */
import assert from "node:assert/strict";
import * as fs from "node:fs";
import * as path from "node:path";
import { after, before, test } from "node:test";
import { readIfAny, REPOSITORY } from "./sandbox";
import { Session, shows, type Workbench } from "./workbench";

interface Chapter {
  readonly name: string;
  readonly startsInstalled: boolean;
  hasBegun: boolean;
  hasFailed: boolean;
}

const wanted = process.argv.slice(2);
const chapters: Chapter[] = [];
const session = new Session();

export const { agent, sandbox, server } = session;
export let ui: Workbench;

/** The extension's output channel. */
export function log(): string {
  return server.logs("-overloop.log");
}

export async function assertNoNotifications(): Promise<void> {
  await ui.command("Notifications: Show Notifications");
  await shows(ui.notificationCenter, /no new notifications/i);
  await ui.command("Notifications: Hide Notifications");
}

/** Starts a chapter, to which the steps that follow belong. */
export function chapter(name: string, { startsInstalled } = { startsInstalled: true }): void {
  chapters.push({ name, startsInstalled, hasBegun: false, hasFailed: false });
}

/** A new install with no data, default settings, and the views on screen. */
async function beginInstalled(): Promise<void> {
  await ui.page.keyboard.press("Escape");
  sandbox.providePython();
  sandbox.forgetAgents();
  agent.overloop(["install"]);
  await ui.configure({ "overloop.allProjects": false });
  await ui.command("View: Close All Editors");
  await ui.command("Notifications: Clear All Notifications");
  await ui.command("overloop: Refresh");
  await shows(ui.status, /^0 loops · 0 reads · 0 trims$/);
  await ui.status.click();
  await shows(ui.welcome("Spills"), /^No spills yet/);
}

/** After a failure the chapter's later steps would only time out, so they are skipped. */
export function step(name: string, body: () => Promise<void> | void): void {
  const current = chapters.at(-1);
  assert.ok(current, "a step needs a chapter");
  if (wanted.length > 0 && !wanted.includes(current.name)) return;
  test(`${current.name}: ${name}`, async (t) => {
    if (current.hasFailed) {
      t.skip("an earlier step failed");
      return;
    }
    try {
      if (current.startsInstalled && !current.hasBegun) await beginInstalled();
      current.hasBegun = true;
      await body();
      assert.equal(readIfAny(path.join(sandbox.data, "errors.log")), "", "the hook logged an error");
    } catch (error) {
      current.hasFailed = true;
      const picture = path.join(REPOSITORY, "dist", `workbench-failure-${current.name}.png`);
      console.log(`screenshot: ${picture}\n${log().slice(-1500)}\n${server.logs("remoteexthost.log").slice(-600)}`);
      await ui.page.screenshot({ path: picture });
      throw error;
    }
  });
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
