"""The ways in which overloop gets into Claude Code. A route is a function that sets it up as a person would."""

import functools
import shutil
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import client
from plugin_route import plugin
from support import PYZ, need, run


def settings(home, project):
    """Download the .pyz, install it and delete it."""
    need(PYZ.exists(), "dist/overloop.pyz is not built; use `python3 build.py test`")
    need(shutil.which("curl"), "there is no curl")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=PYZ.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        fetched = run("curl", "--noproxy", "*", "-fO", f"http://127.0.0.1:{web.server_port}/overloop.pyz", cwd=home)
        web.shutdown()
    assert fetched.returncode == 0, fetched.stderr
    installed = run(sys.executable, "overloop.pyz", "install", cwd=home)
    assert installed.returncode == 0, installed.stderr
    (home / "overloop.pyz").unlink()
    shutil.rmtree(home / ".shiv")


ROUTES = [settings, plugin]


def player(route, home, project, release=client.NEWEST):
    """Set overloop up by a route, and return a function that plays a script."""
    need(sys.platform == "linux", "Claude Code is driven on Linux only")
    need(not client.why_not(release), client.why_not(release))
    route(home, project)
    return lambda *script, **options: client.play(list(script), home, project, release=release, **options)
