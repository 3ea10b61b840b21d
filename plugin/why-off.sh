# Sourced by both hooks. Sets `why_off` to a sentence for the person, or to nothing if all is well.

has_settings_hooks() {
  command -p grep -qs 'from overloop import hook' \
    "${CLAUDE_CONFIG_DIR:-$HOME/.claude}/settings.json" "$CLAUDE_PROJECT_DIR/.claude/settings.local.json"
}

why_off=
if [ -n "$PLUGIN_OVERLOOP_PYTHON" ]; then # The module sets this before any command hook runs.
  why_off=${PLUGIN_OVERLOOP_OFF:+overloop: $PLUGIN_OVERLOOP_OFF}
elif [ -z "$OVERLOOP_JOB" ] && ! has_settings_hooks; then # `overloop run` and `install` guard without the module.
  why_off='overloop is off: this Claude Code cannot run its plugin. Update Claude Code, or run `python overloop.pyz install`.'
fi
