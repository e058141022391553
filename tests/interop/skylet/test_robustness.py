"""Loads and inputs that skylet does not cope with."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import processes
from harness.client import Client
from harness.programs import SUCCEEDS, runs_until, stand_in
from harness.runtime import PORT
from harness.waiting import until_equal


def test_status_and_cancel_answer_beside_200_follow_streams(headlet):
    job_id = headlet.grpc.submit(runs_until("never"), until="RUNNING")
    streams = [headlet.client.tail_logs(job_id=job_id, follow=True) for _ in range(200)]
    for stream in streams:
        stream.until_shown("Waiting for task resources")
    assert headlet.grpc.status(job_id) == "RUNNING"
    assert headlet.grpc.cancel(job_id) == [job_id]
    [(text, exit_code)] = {stream.result() for stream in streams}
    assert "Job finished (status: CANCELLED)" in text
    assert exit_code == 103


def test_a_driver_that_cannot_start_fails_and_shows_why(headlet):
    broken = headlet.grpc.submit(stand_in("import a_missing_module"))
    headlet.grpc.submit(SUCCEEDS, until="SUCCEEDED")
    assert headlet.grpc.status(broken) == "FAILED_DRIVER"
    text, exit_code = headlet.client.tail_logs(job_id=broken).result()
    assert "No module named 'a_missing_module'" in text
    assert exit_code == 100


def test_a_driver_that_exits_cleanly_without_an_outcome_has_failed(headlet):
    job_id = headlet.grpc.submit(stand_in("job.start()"), until="FAILED_DRIVER")
    until_equal(lambda: headlet.twin(job_id)["state"], "failed")


def test_simultaneous_repeats_of_queue_job_run_it_once(headlet):
    job = headlet.grpc.add()
    program = stand_in("job.note('ran'); job.start(); job.finish()")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: headlet.grpc.queue(job, program), range(8)))
    headlet.grpc.submit(SUCCEEDS, until="SUCCEEDED")
    assert headlet.journal() == ["ran"]
    assert len(headlet.native_jobs()) == 2


def test_a_burst_of_jobs_starts_in_order(headlet):
    job_ids = [headlet.grpc.submit(stand_in("job.note(job.id); job.start(); job.finish()")) for _ in range(20)]
    for job_id in job_ids:
        headlet.grpc.until(job_id, "SUCCEEDED")
    assert headlet.journal() == [str(job_id) for job_id in job_ids]


def test_invalid_utf8_does_not_break_a_followed_log(headlet):
    program = stand_in(r"job.start(); job.write(b'a\xffb\n'); job.wait_at('on'); job.write(b'\xc3(\n'); job.finish()")
    stream = headlet.client.tail_logs(job_id=headlet.grpc.submit(program), follow=True)
    stream.until_shown("a\ufffdb\n")
    headlet.open_gate("on")
    text, exit_code = stream.result()
    assert "a\ufffdb\n\ufffd(\n" in text
    assert exit_code == 0


def test_a_character_may_arrive_in_two_writes(headlet):
    program = stand_in(r"job.start(); job.write(b'one\n\xc3'); job.wait_at('on'); job.write(b'\xa9\n'); job.finish()")
    stream = headlet.client.tail_logs(job_id=headlet.grpc.submit(program), follow=True)
    stream.until_shown("one\n")
    headlet.open_gate("on")
    assert "one\né\n" in stream.result()[0]


def test_a_line_larger_than_a_message_arrives_whole(headlet):
    program = stand_in("job.start(); job.write(b'x' * 5_000_000 + b'\\n'); job.finish()")
    text, _ = headlet.client.tail_logs(job_id=headlet.grpc.submit(program, until="SUCCEEDED")).result()
    assert max(map(len, text.splitlines())) == 5_000_000


@pytest.mark.parametrize("name", ["x/../../outside", "two words", "it's $HOME; (really)"])
def test_any_name_keeps_its_log_in_the_log_folder(headlet, name):
    job_id = headlet.grpc.submit(SUCCEEDS, name=name, until="SUCCEEDED")
    log = headlet.run_log(job_id).resolve()
    assert log.parents[1] == headlet.home / "sky_logs"
    assert "Waiting for task resources" in log.read_text()


def test_it_listens_on_loopback_only(headlet):
    assert set(processes.listening(PORT)) == {"127.0.0.1", "::1"}
    over_ipv6 = Client("[::1]")
    assert over_ipv6.add_job(job_name="job").job_id == 1
    over_ipv6.close()


def has_other_users():
    with open("/proc/self/uid_map") as ranges:
        return os.geteuid() == 0 and int(ranges.read().split()[2]) > 65534


@pytest.mark.skipif(not has_other_users(), reason="needs root, to become another user")
def test_another_user_is_turned_away(headlet):
    def add_job_as(uid):
        return headlet.python(
            "import grpc, os\n"
            f"add_job = grpc.insecure_channel('127.0.0.1:{PORT}').unary_unary('/jobs.v1.JobsService/AddJob')\n"
            # Only now, since that user may be unable to read Python's library. The channel connects on first use.
            f"os.setuid({uid})\n"
            "print(add_job.future(b'', timeout=30).code().name)"
        ).strip()

    assert add_job_as(65534) in ("PERMISSION_DENIED", "UNAVAILABLE")
    assert headlet.sql("SELECT * FROM jobs") == []
    assert add_job_as(0) == "OK"
