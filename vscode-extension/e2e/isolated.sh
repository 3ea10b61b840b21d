#!/bin/sh
# Runs a command in a network namespace that has only loopback. The test workbench has no password.
set -eu
[ "$(id -u)" = 0 ] && as_root= || as_root=--map-root-user
PATH=$PATH:/usr/sbin:/sbin exec unshare --net $as_root sh -c 'ip link set lo up && exec "$@"' sh "$@"
