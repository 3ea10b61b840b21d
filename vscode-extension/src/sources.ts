import * as path from "node:path";
import { agentName, CLAUDE } from "./agents";
import { oneLine } from "./format";

interface Entry {
  readonly project: string;
  readonly host: string;
}

/** The fewest last folders of a project's path that tell it from the others. */
function projectName(project: string, projects: readonly string[]): string {
  const folders = project.split(path.sep);
  for (let count = 1; count < folders.length; count++) {
    const name = folders.slice(-count).join(path.sep);
    if (name && !projects.some((other) => other !== project && other.endsWith(path.sep + name))) return name;
  }
  return project || "unknown project";
}

/** Says where a list's entries come from, but only as far as that is not obvious. */
export class Sources {
  private readonly projects: readonly string[];
  private readonly hasOtherAgents: boolean;

  constructor(entries: readonly Entry[]) {
    this.projects = [...new Set(entries.map((entry) => entry.project))];
    this.hasOtherAgents = entries.some((entry) => agentName(entry.host) !== agentName(CLAUDE));
  }

  key({ project, host }: Entry): string {
    return `${agentName(host)} ${project}`;
  }

  /** The project when there are several, and the agent unless all is Claude Code's. */
  words({ project, host }: Entry): string[] {
    const words: string[] = [];
    if (this.projects.length > 1) words.push(oneLine(projectName(project, this.projects), 40));
    if (this.hasOtherAgents) words.push(agentName(host));
    return words;
  }
}
