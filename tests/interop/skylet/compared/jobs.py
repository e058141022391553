"""JobsService, apart from logs."""

import stat
import struct

from sky.skylet.job_lib import JobLibCodeGen

from harness import processes
from harness.programs import SUCCEEDS, Job, pends_until, runs_until, stand_in
from harness.runtime import NEW
from harness.waiting import until, until_equal
from skylet.compared.transcript import attempt


def statuses(node, *job_ids):
    return [node.grpc.status(job_id) for job_id in job_ids]


def empty_node(node, see):
    client = node.client
    see("version", client.get_managed_job_controller_version())
    see("status of the latest", client.get_job_status())
    see("status of an unknown job", client.get_job_status(job_ids=[9]))
    see("queue", client.get_job_queue(all_jobs=True))
    see("cancel an unknown job", client.cancel_jobs(job_ids=[9]))
    see("cancel all", client.cancel_jobs(cancel_all=True))
    see("sweep", client.update_status())
    see("fail all", client.fail_all_in_progress_jobs())
    see("submit time", attempt(client.get_job_submitted_timestamp))
    see("end time", attempt(client.get_job_ended_timestamp))
    see("log dir of the latest", attempt(client.get_log_dirs_for_jobs))
    see("log dir of an unknown job", client.get_log_dirs_for_jobs(job_ids=[9]))
    see("empty QueueJob", attempt(client.queue_job))
    see("log of the latest", client.tail_logs())
    see("log of an unknown job", client.tail_logs(job_id=99, follow=True))
    see("log of an unknown managed job", client.tail_logs(job_id=99, managed_job_id=7))
    see("autostopping", client.is_autostopping())
    if NEW:
        see("exit codes", client.get_job_exit_codes())
    for table in ("jobs", "pending_jobs"):
        see(f"columns of {table}", [column["name"] for column in node.sql(f"PRAGMA table_info({table})")])
    see("journal mode", node.sql("PRAGMA journal_mode")[0][0])


def adding(node, see):
    client = node.client

    def add(**fields):
        return client.add_job(**{"username": "alice", "run_timestamp": "stamp", "metadata": "{}", **fields})

    see("first", add(job_name="train", resources_str="1x[A100:8]", metadata='{"git_commit": "abc", "n": [1]}'))
    see("same timestamp", add(job_name="train"))
    see("no name", add())
    see("empty name", add(job_name="", username=""))
    see("name beyond ASCII", add(job_name="grüße 世界", username="bob"))
    see("row", dict(node.row(1)))
    see("log folders", sorted(path.name for path in node.home.glob("sky_logs/*")))
    see("status of the latest", client.get_job_status())
    see("several statuses", client.get_job_status(job_ids=[2, 9, 1, 2]))
    see("active jobs", client.get_job_queue())
    see("all jobs", client.get_job_queue(all_jobs=True))
    for user in ("bob", "bo", ""):
        see(f"jobs of {user!r}", client.get_job_queue(all_jobs=True, user_hash=user))
    see("log dir of the latest", client.get_log_dirs_for_jobs())
    see("several log dirs", client.get_log_dirs_for_jobs(job_ids=[1, 9, 3]))
    see("cancel an INIT job", client.cancel_jobs(job_ids=[1], cancel_all=True))
    see("that job", node.grpc.status(1))

    see("name that climbs", add(job_name="a/../../b").log_dir)
    see("name with a NUL", add(job_name="a\0b").log_dir)
    see("name with a slash", add(job_name="a/b c..d").log_dir)
    see("names as listed", [job.job_name for job in client.get_job_queue(all_jobs=True).jobs])
    job_id = add(metadata="").job_id
    see("empty metadata as stored", node.row(job_id)["metadata"])
    see("empty metadata as listed", attempt(lambda: client.get_job_queue(all_jobs=True).jobs[0].metadata))


def queueing(node, see):
    route = node.grpc
    program = stand_in("""
        job.note(os.getcwd()); job.note(os.environ.get("PYTHONPATH")); job.note(sys.argv[0])
        job.note(sys.stdin.read()); job.note(sys.executable)
        print("to stdout"); print("to stderr", file=sys.stderr)
        job.announce(); job.wait_at("first"); job.start(); job.finish()
    """)
    first = route.add()
    route.queue(first, program)
    see("status at once", route.status(first.id))
    script = node.expand(first.script_path)
    see("script", (script.read_text() == program(first), stat.filemode(script.stat().st_mode)))
    node.announced("driver-1")
    until("the pid is stored", lambda: node.row(first.id)["pid"])
    see("the driver's surroundings", node.journal())
    see("the driver's output", node.run_log(first.id).read_text())
    see("launched", node.client.get_job_queue())
    node.ssh.shell(JobLibCodeGen.update_status())
    see("after Python's sweep", route.status(first.id))
    node.open_gate("first")
    route.until(first.id, "SUCCEEDED")

    uploaded = route.add()
    node.expand(uploaded.script_path).write_text(SUCCEEDS(uploaded))
    route.queue(uploaded, None)
    route.until(uploaded.id, "SUCCEEDED")
    see("finished", node.client.get_job_queue(all_jobs=True))

    def runs_after_queueing(job, body):
        route.queue(job, stand_in(f"job.note('run of {job.id}'); {body}"))
        until("it has left PENDING", lambda: route.status(job.id) != "PENDING")
        # Jobs start in order, so once a later one has run, this one has had its chance.
        route.submit(SUCCEEDS, until="SUCCEEDED")
        return node.journal().count(f"run of {job.id}")

    see("runs of an unknown job", runs_after_queueing(Job(0, "~/sky_logs/0-job"), "job.start()"))
    see("runs of a finished job, queued again", runs_after_queueing(uploaded, "job.start(); job.finish()"))
    live = route.add()
    see("runs of a live job", runs_after_queueing(live, "job.start(); job.wait_at('never')"))
    see("runs of a live job, queued again", runs_after_queueing(live, "job.start(); job.wait_at('never')"))


def cancelling(node, see):
    client, route = node.client, node.grpc
    done = route.submit(SUCCEEDS, until="SUCCEEDED")
    polite = stand_in("""
        job.on_term(lambda: (job.note("got TERM"), os._exit(0)))
        job.announce(); job.start(); job.wait_at("never")
    """)
    running = route.submit(polite, until="RUNNING")
    setting_up = route.submit(stand_in("job.set(status='SETTING_UP'); job.wait_at('never')"), until="SETTING_UP")
    route.submit(runs_until("never"), user="bob", until="RUNNING")
    route.submit(runs_until("never"), until="RUNNING")
    waiting = route.submit(pends_until("never"))
    node.announced(f"driver-{waiting}")
    behind = route.submit(SUCCEEDS)
    last_of_bob = route.submit(SUCCEEDS, user="bob")
    next_up = route.submit(runs_until("never"))
    route.add()
    everything = range(1, 11)
    see("active jobs", client.get_job_queue())
    see("active jobs of one user", client.get_job_queue(user_hash="bob"))

    see("no ids", client.cancel_jobs())
    see("no ids, but a user", client.cancel_jobs(user_hash="alice"))
    driver = node.announced(f"driver-{running}")
    see("ids", client.cancel_jobs(job_ids=[running, 99, behind, done, setting_up, 10], user_hash="bob"))
    see("statuses at once", statuses(node, *everything))
    processes.until_gone(driver)
    see("signal", node.journal())
    see("again", client.cancel_jobs(job_ids=[running]))
    see("all of one user", client.cancel_jobs(cancel_all=True, user_hash="bob"))
    see("the job that holds back the queue", route.cancel(waiting))
    route.until(next_up, "RUNNING")
    see("all", client.cancel_jobs(cancel_all=True))
    see("jobs afterwards", client.get_job_queue(all_jobs=True))
    see("log of a job that never started", client.tail_logs(job_id=last_of_bob))
    if NEW:
        see("exit codes", client.get_job_exit_codes(job_id=running))

    deaf = stand_in("job.on_term(job.start); job.announce(); job.start(); job.wait_at('never')")
    job_id = route.submit(deaf, until="RUNNING")
    driver, first_start = node.announced(f"driver-{job_id}"), node.row(job_id)["start_at"]
    see("a driver that ignores TERM", route.cancel(job_id))
    until("the driver has undone the cancel", lambda: node.row(job_id)["start_at"] != first_start)
    see.eventually("what becomes of that driver", lambda: (processes.alive(driver), route.status(job_id)))


def sweeping(node, see):
    client, route = node.client, node.grpc
    alive = route.submit(runs_until("alive"), until="RUNNING")
    fresh, stale = route.add(), route.add()
    node.sql("UPDATE jobs SET submitted_at = submitted_at - 61 WHERE job_id = ?", stale.id)
    client.update_status()
    see("live, new and stale jobs", statuses(node, alive, fresh.id, stale.id))
    route.queue(stale, SUCCEEDS)
    route.until(stale.id, "SUCCEEDED")

    crashed = route.submit(stand_in("job.announce(); job.wait_at('crash'); job.crash()"))
    behind = route.submit(SUCCEEDS)
    shell = node.announced(f"driver-{crashed}").parent()
    node.open_gate("crash")
    processes.until_gone(shell)
    see.eventually("a crashed driver and the job behind it", lambda: statuses(node, crashed, behind))
    client.update_status()
    see("the crashed job after a sweep", (route.status(crashed), node.row(crashed)["end_at"] is not None))
    see.eventually("the job behind it after a sweep", lambda: route.status(behind))
    if NEW:
        see("exit codes of the crashed job", client.get_job_exit_codes(job_id=crashed))


def failing_all(node, see):
    route = node.grpc
    route.submit(SUCCEEDS, until="SUCCEEDED")
    running = route.submit(stand_in("job.start(); job.wait_at('on'); job.note('still alive'); job.wait_at('never')"))
    route.until(running, "RUNNING")
    node.announced(f"driver-{route.submit(pends_until('never'))}")
    route.submit(SUCCEEDS)
    route.add()
    see("reply", node.client.fail_all_in_progress_jobs())
    see("jobs", node.client.get_job_queue(all_jobs=True))
    see("the next job", route.submit(SUCCEEDS, until="SUCCEEDED"))
    node.open_gate("on")
    until_equal(node.journal, ["still alive"])


def outcomes(node, see):
    client, route = node.client, node.grpc
    jobs = {"succeeded": route.submit(SUCCEEDS, until="SUCCEEDED")}
    for status, codes in (("FAILED", "0,7,137"), ("FAILED_SETUP", "3")):
        columns = {"exit_codes": codes} if NEW else {}
        jobs[status] = route.submit(stand_in(f"job.start(); job.finish({status!r}, **{columns})"), until=status)
    jobs["running"] = route.submit(runs_until("end"), until="RUNNING")
    jobs["unknown"] = 99
    jobs["latest"] = None

    def matches_row(call, column, job_id):
        sent, stored = call(job_id=job_id).timestamp, node.row(job_id or jobs["running"])[column]
        return (sent,) == struct.unpack("f", struct.pack("f", stored))

    for name, job_id in jobs.items():
        for call, column in (
            (client.get_job_submitted_timestamp, "submitted_at"),
            (client.get_job_ended_timestamp, "end_at"),
        ):
            see(f"{column} of {name}", attempt(matches_row, call=call, column=column, job_id=job_id))
        see(f"log of {name}", client.tail_logs(job_id=job_id))
        if NEW:
            see(f"exit codes of {name}", client.get_job_exit_codes(job_id=job_id))
    node.open_gate("end")
    route.until(jobs["running"], "SUCCEEDED")
    see("end_at of latest, once ended", matches_row(client.get_job_ended_timestamp, "end_at", None))
    see("jobs", client.get_job_queue(all_jobs=True))


def controller_calls(node, see):
    job = node.grpc.add()
    task = {"task_id": 0, "name": "task", "resources_str": "1x[CPU:1+]", "metadata_json": "{}"}
    managed = {"name": "managed", "workspace": "default", "entrypoint": "sky jobs launch", "tasks": [task]}
    see("QueueJob with a managed job", attempt(node.grpc.queue, job=job, program=SUCCEEDS, managed_job=managed))
    until("it has left the queue", lambda: node.grpc.status(job.id) in ("INIT", "SUCCEEDED"))
    see("that job", node.grpc.status(job.id))
    if NEW:
        request = {"name": "managed", "workspace": "default", "task_ids": [0], "task_names": ["task"]}
        request |= {"metadata_jsons": ["{}"], "execution": "serial", "is_primary_in_job_groups": [True]}
        for count in (0, 1, 2):
            see(f"ids for {count}", attempt(node.client.set_job_info_without_job_id, num_jobs=count, **request))


SCENARIOS = [empty_node, adding, queueing, cancelling, sweeping, failing_all, outcomes, controller_calls]
