import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import * as path from "node:path";
import { readIfAny, type Sandbox } from "./sandbox";

interface HookFile {
  hooks: Record<string, { hooks: { bash: string }[] }[] | undefined>;
}

/** Plays Copilot CLI's part: it runs the commands that overloop registered there, with the events of one session. */
export class Copilot {
  private readonly session = randomUUID();
  readonly hookFile: string;

  constructor(private readonly sandbox: Sandbox) {
    this.hookFile = path.join(sandbox.home, ".copilot", "hooks", "overloop.json");
  }

  run(command: string, output: string, exitCode: number): void {
    const call = { tool_name: "Bash", tool_input: { command, description: "Run it" } };
    if (this.send("PreToolUse", call).includes('"deny"')) return;
    const text = `${output}\n<shellId: 1 completed with exit code ${exitCode}>`;
    this.send("PostToolUse", { ...call, tool_result: { result_type: "success", text_result_for_llm: text } });
  }

  private send(name: string, fields: object): string {
    const { env, project } = this.sandbox;
    const entry = (JSON.parse(readIfAny(this.hookFile)) as HookFile).hooks[name]?.[0]?.hooks[0];
    assert.ok(entry, `overloop has no ${name} hook in Copilot CLI`);
    const input = JSON.stringify({ hook_event_name: name, session_id: this.session, cwd: project, ...fields });
    return execFileSync(env.SHELL, ["-c", entry.bash], { env, cwd: project, input, encoding: "utf8" });
  }
}
