/** The workbench suite. `npm run e2e` runs every chapter, and `npm run e2e -- spills report` only those. */
import "./chapters/start";
import "./chapters/spills";
import "./chapters/incidents";
import "./chapters/health";
import "./chapters/installs";
import "./chapters/agents";
import "./chapters/claude";
import "./chapters/report";
import "./chapters/folders";
