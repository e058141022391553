"""Every way in which headlet is meant to answer differently from skylet.

Each difference lists the cases that show it, as `(scenario, case): (skylet, headlet)`. All other cases must be equal.
"""

from harness.runtime import NEW
from skylet.compared.transcript import Failure, Log

INTERNAL = Failure("INTERNAL")
BARE = Failure("INTERNAL", explained=False)
UNIMPLEMENTED = Failure("UNIMPLEMENTED")

MARKER = "Waiting for task resources on 1 node.\n"
TRAILER = "\x1b[0m\x1b[32m✓ Job finished (status: SUCCEEDED).\x1b[0m\x1b[0m\n"
CRASHED = TRAILER.replace("SUCCEEDED", "FAILED_DRIVER")


def only(version_matches, cases):
    return cases if version_matches else {}


DIFFERENCES = {
    "Errors stay INTERNAL, but always carry details.": {
        ("empty_node", "submit time"): (BARE, INTERNAL),
        ("empty_node", "end time"): (BARE, INTERNAL),
        ("outcomes", "submitted_at of unknown"): (BARE, INTERNAL),
        ("outcomes", "end_at of unknown"): (BARE, INTERNAL),
        ("outcomes", "end_at of running"): (BARE, INTERNAL),
        ("outcomes", "end_at of latest"): (BARE, INTERNAL),
    },
    "In the log folder of a name with a `..` component or a NUL, slashes and NULs become `_`.": {
        ("adding", "name that climbs"): ("~/sky_logs/6-a/../../b", "~/sky_logs/6-a_.._.._b"),
        ("adding", "name with a NUL"): ("~/sky_logs/7-a\0b", "~/sky_logs/7-a_b"),
    },
    "Empty metadata is stored as `{}`, so it does not break the listing.": {
        ("adding", "empty metadata as stored"): ("", "{}"),
        ("adding", "empty metadata as listed"): (INTERNAL, "{}"),
    },
    "QueueJob does nothing to a job that has been queued before.": {
        ("queueing", "runs of a finished job, queued again"): (1, 0),
        ("queueing", "runs of a live job, queued again"): (2, 1),
    },
    "GetLogDirsForJobs gives an empty map when there are no jobs.": {
        ("empty_node", "log dir of the latest"): (INTERNAL, {}),
    },
    "SetJobInfoWithoutJobId is UNIMPLEMENTED.": only(
        NEW,
        {
            ("controller_calls", "ids for 0"): ({}, UNIMPLEMENTED),
            ("controller_calls", "ids for 1"): ({"job_ids": ["1"]}, UNIMPLEMENTED),
            ("controller_calls", "ids for 2"): (INTERNAL, UNIMPLEMENTED),
        },
    ),
    "Under the old runtime, QueueJob with a managed job is UNIMPLEMENTED.": only(
        not NEW,
        {
            ("controller_calls", "QueueJob with a managed job"): (None, UNIMPLEMENTED),
            ("controller_calls", "that job"): ("SUCCEEDED", "INIT"),
        },
    ),
    "A crashed driver fails at once, and the queue moves on.": {
        ("sweeping", "a crashed driver and the job behind it"): (
            ["PENDING", "PENDING"],
            ["FAILED_DRIVER", "SUCCEEDED"],
        ),
        ("sweeping", "the job behind it after a sweep"): ("PENDING", "SUCCEEDED"),
    },
    "A cancelled driver is killed after the grace period, and cannot undo the cancel.": {
        ("cancelling", "what becomes of that driver"): ((True, "RUNNING"), (False, "CANCELLED")),
    },
    "A cancel also ends the processes that left the job's tree.": {
        ("ray_queue", "strays alive after the cancel"): (3, 0),
    },
    "A FAILED_DRIVER job whose log has no start marker shows all of it.": {
        ("finished_logs", "no marker, crashed"): (Log(CRASHED, 100), Log(f"no ray\n{CRASHED}", 100)),
    },
    "With `tail`, the start marker counts wherever it is, and not only in the first 20 lines.": {
        ("finished_logs", "late marker before the last lines"): (Log(TRAILER, 0), Log(f"line 4\nline 5\n{TRAILER}", 0)),
    },
    "`tail_offset` never reaches the lines before the start marker.": only(
        NEW, {("finished_logs", "last 3 before the last 31"): (Log(f"noise\n{TRAILER}", 0), Log(TRAILER, 0))}
    ),
    "Under the old runtime, `tail` keeps carriage returns, as the new skylet does.": only(
        not NEW,
        {
            ("finished_logs", "carriage returns in the last lines"): (
                Log(f"50%\n100%\ndone\n{TRAILER}", 0),
                Log(f"50%\r100%\r\ndone\n{TRAILER}", 0),
            )
        },
    ),
    "GetVersion gives 42 under the old runtime too.": only(
        not NEW, {("empty_node", "version"): ({"controller_version": "25"}, {"controller_version": "42"})}
    ),
    "Invalid UTF-8 becomes U+FFFD, and does not cut the log short.": {
        ("finished_logs", "invalid UTF-8"): (Log("", 0), Log(f"{MARKER}a\ufffdb\n{TRAILER}", 0)),
    },
    "A last line without a newline is sent when following.": {
        ("live_logs", "no final newline"): (Log(MARKER + TRAILER, 0), Log(f"{MARKER}last words{TRAILER}", 0)),
    },
    "A legacy hook is stored only in the list of hooks, which is all that SkyPilot reads.": only(
        NEW,
        {
            ("settings", "legacy hook: hook in the setting"): (("echo 'é'\n", 3600), (None, 3600)),
            ("settings", "legacy hook for down: hook in the setting"): (("true", 9), (None, 3600)),
            ("settings", "legacy hook and hooks: hook in the setting"): (("false", 3600), (None, 3600)),
        },
    ),
    "Open log streams never hold up other calls.": {
        ("crowded_logs", "status"): (Failure("DEADLINE_EXCEEDED"), {"job_statuses": {"1": "JOB_STATUS_RUNNING"}}),
    },
    # These depend on timing in skylet too, so a transcript joins the chunks.
    "A log is cut into messages at other places.": {},
}

SERVERS = ("skylet", "headlet")


def intended(scenario, server):
    """What the server must give in those cases of the scenario in which the two differ."""
    return {
        case: sides[SERVERS.index(server)]
        for cases in DIFFERENCES.values()
        for (owner, case), sides in cases.items()
        if owner == scenario
    }
