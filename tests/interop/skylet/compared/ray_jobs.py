"""SkyPilot's own driver programs, on a real Ray head."""

from harness import processes, ray_head
from harness.programs import ESCAPES, on_ray, shell_wait_at, shell_with_strays
from harness.runtime import NEW
from harness.waiting import until

MARKER = "Waiting for task resources on "


def ray_outcomes(node, see):
    # Ray forwards output late, so each command stays until its line has been seen.
    speak = f"echo said $((6 * 7)); {shell_wait_at('heard')}"
    programs = {"SUCCEEDED": on_ray(speak, setup="true"), "FAILED": on_ray(f"{speak}; exit 7")}
    if NEW:
        programs["FAILED_SETUP"] = on_ray("true", setup=f"{speak}; exit 3")
    jobs = {status: node.grpc.submit(program, name=status.lower()) for status, program in programs.items()}
    streams = {status: node.client.tail_logs(job_id=job_id, follow=True) for status, job_id in jobs.items()}
    for stream in streams.values():
        stream.until_shown("said 42\n")
    see("active jobs", node.client.get_job_queue())
    node.open_gate("heard")
    for status, job_id in jobs.items():
        text, exit_code = streams[status].result()
        assert node.grpc.status(job_id) == status
        # The lines in between carry pids, and whatever Ray chose to warn of.
        lines = text.splitlines()
        see(f"log of {status}", (lines[0], lines[-1], text.count("said 42\n"), exit_code))
        if NEW:
            see(f"exit codes of {status}", node.client.get_job_exit_codes(job_id=job_id))
    see("jobs", node.client.get_job_queue(all_jobs=True))


def ray_queue(node, see):
    route = node.grpc
    hog = route.submit(on_ray(shell_with_strays("hog"), cpus=ray_head.CPUS))
    waiting = route.submit(on_ray("echo second >> ~/journal"))
    behind = route.submit(on_ray("echo third >> ~/journal"))
    command, strays = node.announced("hog"), [node.announced(f"hog-{escape}") for escape in ESCAPES]
    until("the second job waits for Ray", lambda: MARKER in node.run_log(waiting).read_text())
    see("one runs, one waits for Ray, one is not launched", node.client.get_job_queue())

    see("cancel", route.cancel(hog, behind))
    route.until(waiting, "SUCCEEDED")
    # Under skylet this is a race: Ray may kill SkyPilot's clean-up daemon before that has ended the command.
    if see.server == "headlet":
        processes.until_gone(command)
    see.eventually("strays alive after the cancel", lambda: sum(map(processes.alive, strays)))
    see("commands run", node.journal())
    see("jobs", node.client.get_job_queue(all_jobs=True))
    see("exit code of the log", node.client.tail_logs(job_id=hog).result()[1])


SCENARIOS = [ray_outcomes, ray_queue]
