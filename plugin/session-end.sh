# Runs when a session ends, by which time Claude Code has stopped the module. Plain `claude -p` prints nothing for a
# halted turn, but it does print the stderr of this hook.

case "$CLAUDE_CODE_ENTRYPOINT" in sdk*) ;; *) exit 0 ;; esac
[ -f "$PLUGIN_OVERLOOP_PYTHON" ] || exit 0

exec "$PLUGIN_OVERLOOP_PYTHON" -I -S -c '
import sys
sys.path.insert(0, sys.argv[1])
import overloop
from overloop_extras import serve
overloop.hook(host=serve.Plugin())' "$CLAUDE_PLUGIN_ROOT"
