# The container's first process. TERM is passed to all the others; after that, or after HUP, it ends once they have.
wait_for_the_rest() {
    kill "$sleeper" 2>/dev/null
    while kill -0 -1 2>/dev/null; do sleep 0.05 2>/dev/null || sleep 1; done
    exit 0
}
trap 'trap "" TERM; kill -TERM -1 2>/dev/null; kill -CONT -1 2>/dev/null; wait_for_the_rest' TERM
trap 'is_over=1' HUP
command -v sleep >/dev/null || { echo "headlet: the image has no sleep command" >&2; exit 127; }
# Scripts that were written for SkyPilot expect a sudo, and this user is root.
for folder in /usr/local/bin /bin; do command -v sudo || ln -s /.headlet/sudo "$folder"; done >/dev/null 2>&1
until [ "$is_over" ]; do
    sleep 86400 &
    sleeper=$!
    echo "$sleeper" > /.headlet/sleeper
    : > /.headlet/started
    wait "$sleeper" 2>/dev/null
done
wait_for_the_rest
