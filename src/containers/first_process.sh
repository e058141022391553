# The container's first process. It passes TERM to all the others when it gets TERM or USR1. After that, or after HUP, it
# ends once they have. When /.headlet/may-live is gone it ends at once, and the kernel then kills them.
wait_for_the_rest() {
    kill "$sleeper" 2>/dev/null
    while kill -0 -1 2>/dev/null; do
        [ -e /.headlet/may-live ] || exit 0
        sleep 0.05 2>/dev/null || sleep 1
    done
    true > /.headlet/drained
    exit 0
}
end_all() {
    trap '' TERM USR1
    kill -TERM -1 2>/dev/null
    kill -CONT -1 2>/dev/null
    wait_for_the_rest
}
[ -e /proc/1/root/.headlet/step.sh ] || { echo "headlet: a container needs pids of its own; remove --pid" >&2; exit 126; }
command -v sleep >/dev/null || { echo "headlet: the image has no sleep command" >&2; exit 127; }
trap end_all USR1
trap 'true > /.headlet/stopped; end_all' TERM
trap 'is_over=1' HUP
{ command exec 9<> /.headlet/alive; } 2>/dev/null
# Scripts that were written for SkyPilot expect a sudo, and this user is root.
for folder in /usr/local/bin /bin; do command -v sudo || ln -s /.headlet/sudo "$folder"; done >/dev/null 2>&1
until [ "$is_over" ]; do
    [ -e /.headlet/may-live ] || exit 0
    { true < /.headlet/bell || exec sleep 86400; } 2>/dev/null &
    sleeper=$!
    echo "$sleeper" > /.headlet/sleeper
    : > /.headlet/started
    wait "$sleeper" 2>/dev/null
done
wait_for_the_rest
