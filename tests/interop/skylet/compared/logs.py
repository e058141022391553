"""TailLogs."""

import hashlib
import os

from harness.programs import pends_until, stand_in
from harness.runtime import NEW
from skylet.compared.transcript import attempt, normalised

MARKER = b"Waiting for task resources on 1 node.\n"


def numbered(count):
    return b"".join(b"line %d\n" % number for number in range(1, count + 1))


def finished_with(node, output, status="SUCCEEDED"):
    program = stand_in(f"job.start(marker=False); job.write({output!r}); job.finish({status!r})")
    return node.grpc.submit(program, until=status)


def finished_logs(node, see):
    tail_logs = node.client.tail_logs
    plain = finished_with(node, b"noise\n" + MARKER + numbered(30))
    see("whole", tail_logs(job_id=plain))
    see("followed", tail_logs(job_id=plain, follow=True))
    see("followed from the last lines", tail_logs(job_id=plain, follow=True, tail=2))
    for tail in (-1, 1, 5, 30, 31, 32, 1000):
        see(f"last {tail}", tail_logs(job_id=plain, tail=tail))
    if NEW:
        for tail, offset in ((3, 2), (0, 5), (3, -1), (5, 29), (3, 31), (3, 32), (3, 1000)):
            see(f"last {tail} before the last {offset}", tail_logs(job_id=plain, tail=tail, tail_offset=offset))

    late = finished_with(node, numbered(25) + MARKER + numbered(5))
    see("late marker", tail_logs(job_id=late))
    see("late marker among the last lines", tail_logs(job_id=late, tail=8))
    see("late marker before the last lines", tail_logs(job_id=late, tail=2))

    returns = finished_with(node, MARKER + b"10%\r50%\r100%\r\ndone\n")
    see("carriage returns", tail_logs(job_id=returns))
    see("carriage returns in the last lines", tail_logs(job_id=returns, tail=3))

    unterminated = finished_with(node, MARKER + b"one\ntwo")
    see("no final newline", tail_logs(job_id=unterminated))
    see("no final newline in the last line", tail_logs(job_id=unterminated, tail=1))

    see("no marker", tail_logs(job_id=finished_with(node, b"noise\n")))
    see("no marker, crashed", tail_logs(job_id=finished_with(node, b"no ray\n", "FAILED_DRIVER")))
    see("invalid UTF-8", tail_logs(job_id=finished_with(node, MARKER + b"a\xffb\n")))

    node.run_log(plain).unlink()
    see("deleted", tail_logs(job_id=plain))


def large_log(node, see):
    # It is too large for one message, and its characters straddle any block size.
    program = stand_in("job.start(); job.write(('aé世😀' * 9 + '\\n').encode() * 60_000); job.finish()")
    job_id = node.grpc.submit(program, until="SUCCEEDED")
    for name, tail in (("whole", 0), ("last lines", 50_000)):
        text, exit_code = normalised(node.client.tail_logs(job_id=job_id, tail=tail))
        see(name, (len(text), hashlib.sha256(text.encode()).hexdigest(), exit_code))


def live_logs(node, see):
    route, tail_logs = node.grpc, node.client.tail_logs

    def writing(gate, before, after, status="SUCCEEDED"):
        body = f"job.write({before!r}); job.start(marker=False); job.wait_at({gate!r}); job.write({after!r})"
        return route.submit(stand_in(f"{body}; job.finish({status!r})"), until="RUNNING")

    job_id = writing("rest", b"noise\n" + MARKER + numbered(3), b"10%\r100%\r\nend\n", "FAILED")
    see("not followed", tail_logs(job_id=job_id))
    streams = {"followed": tail_logs(job_id=job_id, follow=True), "last 2": tail_logs(follow=True, tail=2)}
    if NEW:
        streams["last 2 before the last"] = tail_logs(job_id=job_id, follow=True, tail=2, tail_offset=1)
    for stream in streams.values():
        stream.until_shown("line 2\n")
    node.open_gate("rest")
    for name, stream in streams.items():
        see(name, stream)

    stream = tail_logs(job_id=writing("last", MARKER, b"last words"), follow=True)
    stream.until_shown("1 node.\n")
    node.open_gate("last")
    see("no final newline", stream)

    job_id = writing("never", MARKER, b"")
    stream = tail_logs(job_id=job_id, follow=True)
    stream.until_shown("1 node.\n")
    route.cancel(job_id)
    see("cancelled meanwhile", stream)

    job_id = route.submit(pends_until("resources"))
    node.announced(f"driver-{job_id}")
    stream = tail_logs(job_id=job_id, follow=True)
    see("pending, not followed", tail_logs(job_id=job_id))
    node.open_gate("resources")
    see("followed from pending", stream)

    job_id = route.add().id
    followed, not_followed = tail_logs(job_id=job_id, follow=True), tail_logs(job_id=job_id)
    see("never queued, followed", followed)
    see("never queued, not followed", not_followed)


def crowded_logs(node, see):
    job_id = node.grpc.submit(stand_in("job.start(); job.wait_at('never')"), until="RUNNING")
    skylet_threads = min(32, os.cpu_count() + 4)
    for _ in range(skylet_threads):
        node.client.tail_logs(job_id=job_id, follow=True).until_shown("1 node.\n")
    see.eventually("status", lambda: attempt(node.client.get_job_status, timeout=1))


SCENARIOS = [finished_logs, large_log, live_logs, crowded_logs]
