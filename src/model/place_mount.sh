set -eu
if [ "$1" -ef "$2" ]; then exit; fi
case $2 in /*) to=$2 ;; *) to=./$2 ;; esac

# Moves what is in the directory $1 into $2. Another job may be doing the same.
merge() {
    if [ ! -d "$2" ]; then
        if [ -L "$2" ]; then rm -f "$2" 2>/dev/null || :; fi
        if mv -T "$1" "$2" 2>/dev/null; then return; fi
        mkdir -p "$2"
    fi
    [ -w "$2" ] || chmod u+w "$2" 2>/dev/null || :
    find "$1" -mindepth 1 -maxdepth 1 ! -type d -exec mv -f -t "$2" {} +
    for inner in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        if [ -d "$inner" ]; then merge "$inner" "$2/${inner##*/}"; fi
    done
}

if [ ! -d "$1" ] && [ -e "$to" ] && [ ! -f "$to" ]; then
    printf 'file_mounts: a file cannot replace %s; mount it at the path of a file\n' "$2" >&2
    exit 1
fi
near=$(dirname "$to")
mkdir -p "$near"
if [ -d "$1" ] && [ -d "$to" ]; then near=$to; fi

# Files are copied first and renamed into place, which replaces one that is read-only, running or being read.
# The copy is made beside the source, where no job sees it, unless a rename cannot reach from there.
beside=$(dirname -- "$1")
if [ -w "$beside" ] && { [ ! -w "$near" ] || [ "$(stat -Lc %d "$beside")" = "$(stat -Lc %d "$near")" ]; }; then
    near=$beside
fi
stage=$(mktemp -d "$near/.headlet-XXXXXX")
trap 'chmod -R u+rwX "$stage"; rm -rf "$stage"' EXIT
trap 'exit 143' TERM

if [ -d "$1" ]; then
    cp -RPp "$1/." "$stage/new"
    # Directories stay writable, since their contents are replaced at the next attempt.
    find "$stage" -type d ! -perm -700 -exec chmod u+rwx {} +
    merge "$stage/new" "$to"
else
    cp -p "$1" "$stage/new"
    # A mount point, or a file in another user's directory, can only be written where it is.
    mv -fT "$stage/new" "$to" 2>/dev/null || cp -p "$1" "$to"
fi
