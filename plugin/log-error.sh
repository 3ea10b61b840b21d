# Adds its argument to errors.log as overloop.py would, for when there is no Python to do so.

folder=${OVERLOOP_HOME:-$HOME/.overloop}
case $folder in '~' | '~/'*) folder=$HOME${folder#?} ;; esac

# `command -p` works whatever PATH is, and a bad PATH may be the very fault.
umask 077
command -p mkdir -p "$folder"
printf '%s %s\n' "$(command -p date '+%Y-%m-%d %H:%M:%S')" "$1" >>"$folder/errors.log"
