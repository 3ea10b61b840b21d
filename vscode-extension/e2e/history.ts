import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import * as path from "node:path";
import type { Sandbox } from "./sandbox";

const SECONDS_PER_REQUEST = 40;
const TOKENS_PER_REQUEST = 4000;

interface Work {
  readonly title: string;
  readonly requests: number;
}

/** Writes a past session of Claude Code, whose context grows with each request. */
export function writeTranscript(sandbox: Sandbox, project: string, { title, requests }: Work): void {
  const sessionId = randomUUID();
  const start = Date.now() - requests * SECONDS_PER_REQUEST * 1000;
  const row = (request: number, type: string, message: object) => {
    const timestamp = new Date(start + request * SECONDS_PER_REQUEST * 1000).toISOString();
    return JSON.stringify({ type, sessionId, uuid: randomUUID(), cwd: project, timestamp, message });
  };
  const rows = [row(0, "user", { role: "user", content: title })];
  for (let request = 0; request < requests; request++) {
    const input = { command: `ls src/${request}` };
    const call = { type: "tool_use", id: `toolu_${randomUUID()}`, name: "Bash", input };
    const usage = {
      input_tokens: 5,
      output_tokens: 300,
      cache_creation_input_tokens: TOKENS_PER_REQUEST,
      cache_read_input_tokens: request * TOKENS_PER_REQUEST,
    };
    const reply = { id: `msg_${randomUUID()}`, role: "assistant", model: "claude-sonnet-4-6", content: [call], usage };
    const result = { type: "tool_result", tool_use_id: call.id, content: `module_${request}.ts` };
    rows.push(row(request, "assistant", reply), row(request, "user", { role: "user", content: [result] }));
  }
  const folder = sandbox.folder(`my home/.claude/projects/${project.replace(/[^a-zA-Z0-9]/g, "-")}`);
  fs.writeFileSync(path.join(folder, `${sessionId}.jsonl`), `${rows.join("\n")}\n`);
}
