# Runs when a session starts. If the module cannot run, this is the plugin's only way to say so.

# The module sets this variable before any command hook runs.
[ -n "$PLUGIN_OVERLOOP_PYTHON" ] && exit 0

# Whoever has followed the advice is guarded, and need not hear it again.
settings_hook='from overloop import hook'
grep -qs "$settings_hook" "${CLAUDE_CONFIG_DIR:-$HOME/.claude}/settings.json" && exit 0
grep -qs "$settings_hook" "$CLAUDE_PROJECT_DIR/.claude/settings.local.json" && exit 0

printf '{"systemMessage": "%s %s"}\n' \
  'overloop is off: this Claude Code cannot run its plugin.' \
  'Update Claude Code, or run `python overloop.pyz install`.'
