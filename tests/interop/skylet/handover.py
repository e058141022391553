"""Jobs that are in flight while a node changes hands."""

from harness.programs import stand_in
from harness.waiting import until_equal

NOTED = stand_in("job.note(job.id); job.start(); job.finish()")


def submit_running_waiting_and_queued(node, waiting_driver_schedules=False):
    route, step = node.grpc, "job.schedule()" if waiting_driver_schedules else "pass"
    runs = stand_in("job.note(job.id); job.announce(); job.start(); job.wait_at('go'); print('on'); job.finish()")
    waits = stand_in(f"job.note(job.id); job.announce(); job.wait_at('go'); job.start(); {step}; job.finish()")
    job_ids = [route.submit(runs, until="RUNNING"), route.submit(waits), route.submit(NOTED)]
    node.announced(f"driver-{job_ids[1]}")
    return job_ids


def assert_they_finish_once(node, job_ids):
    node.client.update_status()
    assert [node.grpc.status(job_id) for job_id in job_ids] == ["RUNNING", "PENDING", "PENDING"]
    stream = node.client.tail_logs(job_id=job_ids[0], follow=True)
    node.open_gate("go")
    for job_id in job_ids:
        node.grpc.until(job_id, "SUCCEEDED")
    assert node.journal() == [str(job_id) for job_id in job_ids]
    text, exit_code = stream.result()
    assert "\non\n" in text
    assert exit_code == 0


def until_python_serves(node):
    until_equal(node.served_by, "skylet")
    node.client.reconnect()
