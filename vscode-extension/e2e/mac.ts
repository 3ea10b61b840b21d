/** A second extension, for tests. Extensions share a process, so it can make overloop's believe that it is on a Mac. */
import * as fs from "node:fs";
import * as path from "node:path";

export const TOGGLE_MAC = "Test: Toggle Mac";

const MANIFEST = {
  name: "mac",
  publisher: "test",
  version: "1.0.0",
  engines: { vscode: "^1.90.0" },
  main: "./main.js",
  contributes: { commands: [{ command: "mac.toggle", title: TOGGLE_MAC }] },
};
const MAIN = `
const { commands } = require("vscode");
exports.activate = () => commands.registerCommand("mac.toggle", () => {
  Object.defineProperty(process, "platform", { value: process.platform === "linux" ? "darwin" : "linux" });
  return commands.executeCommand("overloop.refresh");
});`;

export function writeMacExtension(folder: string): void {
  fs.writeFileSync(path.join(folder, "package.json"), JSON.stringify(MANIFEST));
  fs.writeFileSync(path.join(folder, "main.js"), MAIN);
}
