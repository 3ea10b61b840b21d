// Keeps one server for the session, and gives it events in turn. Whatever goes wrong, the answer is "go ahead".

import { type Engine, Hung, Server } from "./server.ts";

/** What every event says of the session. */
export interface Origin {
  session_id: string;
  cwd: string;
  transcript_path: string;
  prompt_id?: string;
  agent_id?: string;
}

/** A settings hook's input. */
export interface HookEvent extends Origin {
  hook_event_name: string;
  tool_response?: unknown;
}

/** The part of a settings hook's output that overloop uses. */
export interface Answer {
  continue?: false;
  stopReason?: string;
  reason?: string;
  systemMessage?: string;
  hookSpecificOutput?: {
    permissionDecision?: "deny" | "ask";
    permissionDecisionReason?: string;
    additionalContext?: string;
    updatedToolOutput?: unknown;
  };
}

// The numbered ones are for a machine whose `python3` is too old.
const PYTHONS = ["python3", "python", "py", ...[15, 14, 13, 12, 11, 10, 9].map((minor) => `python3.${minor}`)];
const RESTARTS = 3;
// The first start may go through a version manager's shim, and compile the code.
const FIRST_START_MS = 15_000;
// An answer takes about a millisecond, and a wait for a lock at most a second.
const ANSWER_MS = 2_000;
// A tenth of the speed at which a saved output is read and copied.
const SAVED_BYTES_PER_MS = 5_000;

function patienceFor(event: HookEvent): number {
  const saved = (event.tool_response as { persistedOutputSize?: unknown } | null | undefined)?.persistedOutputSize;
  return ANSWER_MS + (typeof saved === "number" ? Math.ceil(saved / SAVED_BYTES_PER_MS) : 0);
}

export class Bridge {
  python = "";
  whyOff = "";
  private server: Server | undefined;
  private queue: Promise<unknown> = Promise.resolve();
  private failures = 0;
  private readonly sessionsWithGaps = new Set<string>();

  /** Find Python and start the server. */
  start(engine: Engine): Promise<void> {
    return this.inTurn(async () => {
      for (const python of PYTHONS) {
        this.server = await Server.start(engine, python, FIRST_START_MS).catch(() => undefined);
        this.python = this.server?.python ?? "";
        if (this.server) return;
      }
      this.turnOff(engine, "off: found no Python 3.9 or newer on PATH. Install one, then restart Claude Code.");
    });
  }

  /** Return the answer to an event, or nothing if there is no server to give one. */
  ask(engine: Engine, event: HookEvent): Promise<Answer | undefined> {
    return this.inTurn(async () => {
      while (!this.whyOff) {
        try {
          return await this.exchange(engine, event);
        } catch (error) {
          this.noteFailure(engine);
          if (error instanceof Hung) break; // This call has waited long enough. After a mere death it has not.
        }
      }
      this.sessionsWithGaps.add(event.session_id);
      return undefined;
    });
  }

  /** End the server. The next event starts another, with the environment as it is then. */
  renew(engine: Engine): Promise<void> {
    return this.inTurn(async () => {
      await this.server?.stop(engine);
      this.server = undefined;
    });
  }

  private inTurn<T>(work: () => Promise<T>): Promise<T> {
    const done = this.queue.then(work);
    this.queue = done.catch(() => undefined);
    return done;
  }

  private async exchange(engine: Engine, event: HookEvent): Promise<Answer> {
    this.server ??= await Server.start(engine, this.python, ANSWER_MS);
    for (const session_id of this.sessionsWithGaps) {
      await this.server.ask(engine, { hook_event_name: "EventsLost", session_id }, ANSWER_MS);
      this.sessionsWithGaps.delete(session_id);
    }
    return (await this.server.ask(engine, event, patienceFor(event))) as Answer;
  }

  private noteFailure(engine: Engine): void {
    this.server = undefined;
    this.failures += 1;
    if (this.failures > RESTARTS) {
      this.turnOff(engine, `off: its process failed ${this.failures} times. Restart Claude Code to turn it back on.`);
    }
  }

  private turnOff(engine: Engine, why: string): void {
    this.whyOff = why;
    engine.tell(why);
  }
}
