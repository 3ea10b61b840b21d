"""Earlier releases, unpacked from the repository's history."""

import shutil
import sys

from support import ROOT, run

COMMITS = {"0.1.0": "779543d", "0.2.0": "20e9633"}


def released_tree(version, folder):
    """Unpack a release's program and plugin. A shallow clone lacks them: use `git fetch --unshallow`."""
    archive = folder.with_name(folder.name + ".zip")
    git = ["git", "-c", f"safe.directory={ROOT}", "-C", ROOT]
    done = run(*git, "archive", "-o", archive, COMMITS[version], "--", ".", ":!tests", ":!docs")
    assert done.returncode == 0, done.stderr
    shutil.unpack_archive(archive, folder)
    return folder


def install_release(version, folder, *options):
    """Install an earlier release, as its users did."""
    tree = folder if folder.exists() else released_tree(version, folder)
    done = run(sys.executable, tree / "overloop.py", "install", *options)
    assert done.returncode == 0, done.stdout + done.stderr
