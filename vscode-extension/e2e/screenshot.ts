/** Draws the extension in a dark and a light theme, into dist/. docs/images/vscode.png is the dark one. */
import * as path from "node:path";
import { buildLog } from "./agent";
import { REPOSITORY } from "./sandbox";
import { Session, shows } from "./workbench";

const THEMES = { dark: "Default Dark Modern", light: "Default Light Modern" };
const SETTINGS = { "overloop.allProjects": true, "breadcrumbs.enabled": false, "editor.fontSize": 13 };
/** An incident prints its project, and the picture should hold no path of this machine. */
const PROJECT = "/home/dev/web-shop";
const OTHER_PROJECT = "/home/dev/billing";

async function draw(session: Session): Promise<void> {
  const { agent, sandbox } = session;
  sandbox.providePython();
  agent.overloop(["install"]);
  const shop = agent.another(PROJECT);
  shop.spillMany(["npm ci", "npm run lint", "docker build ."], 1);
  shop.succeed("npm run build", buildLog("> web-shop build", 2600));
  shop.succeed("cd api && npx tsc --noEmit", buildLog("tsc", 500));
  shop.succeed("npx playwright test", buildLog("Running 900 tests", 900));
  for (const name of ["cart.ts", "checkout.ts"]) agent.reread(name);
  agent.another(OTHER_PROJECT).failCall("mcp__postgres__query", { sql: "select * from orders" }, 4, "no such table");
  agent.another(PROJECT).fail("npm run migrate", 3, 'Error: relation "orders" does not exist');
  agent.another(PROJECT).fail("npm test", 6);

  const ui = await session.open({ width: 1240, height: 880 });
  await shows(ui.status, /trims$/);
  await ui.status.click();
  for (const [name, theme] of Object.entries(THEMES)) {
    await ui.configure({ ...SETTINGS, "workbench.colorTheme": theme });
    await ui.themed(name === "dark" ? "vs-dark" : "vs").waitFor();
    await ui.rows("Incidents", "npm test").click();
    await shows(ui.editor, /left-pad/);
    await ui.tooltip(ui.status, /All time/);
    await ui.page.screenshot({ path: path.join(REPOSITORY, "dist", `vscode-${name}.png`), animations: "disabled" });
    await ui.focusEditor();
  }
}

const session = new Session();
void draw(session).finally(() => session.close());
