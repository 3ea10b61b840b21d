"""An MCP server with one tool, which returns so many lines, or fails."""

import json
import sys

TOOL = {"name": "emit", "description": "Emit lines", "inputSchema": {"type": "object"}}

for request in map(json.loads, sys.stdin):
    params = request.get("params", {})
    arguments = params.get("arguments", {})
    text = "\n".join(f"mcp line {n}" for n in range(arguments.get("lines", 1)))
    results = {
        "initialize": {
            "protocolVersion": params.get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "lab", "version": "1"},
        },
        "tools/list": {"tools": [TOOL]},
        "tools/call": {"content": [{"type": "text", "text": text}], "isError": arguments.get("fail", False)},
    }
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": results.get(request["method"], {})}))
        sys.stdout.flush()
