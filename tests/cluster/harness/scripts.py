"""What the jobs run."""

# The head and the big node.
PAIR = ("--nodes", 2, "--cpus", 2)


def note(name: str) -> str:
    return f'touch "$NOTES/{name}-$SKYPILOT_NODE_RANK"'


def after(name: str) -> str:
    return f'until [ -e "$NOTES/{name}" ]; do sleep 0.05; done'


# Children that a process group's TERM would not end. One takes its time over TERM, and so needs the grace period.
UNRULY = f"""
(setsid bash -c 'trap "" TERM HUP; {note("deaf")}; exec sleep 600' &)
( (env -i bash -c 'trap "" TERM HUP; : >"$1"; exec -a "$0" sleep 600' "$MARK" "$NOTES/bare-$SKYPILOT_NODE_RANK" &) & )
setsid bash -c 'save() {{ trap "" TERM; sleep 0.3; {note("saved")}; echo saved; exit; }}
    trap save TERM; {note("careful")}; sleep 600 & wait' &
{after("deaf-$SKYPILOT_NODE_RANK")}; {after("bare-$SKYPILOT_NODE_RANK")}; {after("careful-$SKYPILOT_NODE_RANK")}
{note("up")}
"""

# On TERM it stays until the test lets it go.
LINGERING = f"""
linger() {{ trap '' TERM; {note("told")}; {after("leave")}; exit; }}
trap linger TERM; {note("up")}; sleep 600 & wait
"""
