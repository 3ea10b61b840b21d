import * as vscode from "vscode";

/** The output channel. Errors and the reports of commands go here, never to a notification. */
export class Log implements vscode.Disposable {
  private readonly channel = vscode.window.createOutputChannel("overloop");
  private readonly warnings = new Set<string>();

  write(text: string): void {
    this.channel.appendLine(`[${new Date().toTimeString().slice(0, 8)}] ${text.trimEnd()}`);
  }

  error(error: unknown): void {
    this.write(`Error: ${messageOf(error)}`);
  }

  /** For warnings that every refresh would repeat, such as one about a bad config key. */
  warnOnce(text: string): void {
    if (!this.warnings.has(text)) {
      this.warnings.add(text);
      this.write(`Warning: ${text}`);
    }
  }

  show(): void {
    this.channel.show(true);
  }

  dispose(): void {
    this.channel.dispose();
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
