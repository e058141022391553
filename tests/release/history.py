"""Makes states that have something of every kind in them, and records what their version says of them."""

from typing import Any

from harness import LAB, Shell, Version, eventually

SERVICE = """
name: web
service: {replicas: 1, readiness_probe: /}
envs: {GREETING: hello}
run: |
  mkdir site$HEADLET_REPLICA_ID && cd site$HEADLET_REPLICA_ID
  echo $GREETING | tee index.html
  setsid sleep 300 & echo $! > ../replica$HEADLET_REPLICA_ID.pid
  python3 -m http.server --bind 127.0.0.1 $HEADLET_PORT
"""
FILES = {
    "task.yaml": """
name: task
workdir: project
file_mounts: {~/mounted: project/data}
envs: {WORD: plain}
secrets: {TOKEN: null}
resources:
  cpus: 1
  memory: 1
  accelerators: A100:1
  labels: {team: vision}
  job_recovery: {max_restarts_on_errors: 1}
event_callback: echo $JOB_STATUS >> ~/events$JOB_ID
setup: echo prepared > prepared
run: echo $WORD $TOKEN $(cat prepared data ~/mounted) | tee model
""",
    "pipeline.yaml": "name: pipeline\n---\nname: first\nrun: echo one\n---\nname: second\nrun: echo two\n",
    "parallel.yaml": "name: both\nexecution: parallel\nprimary_tasks: [client]\ntermination_delay: 0s\n"
    "---\nname: server\nrun: sleep 300\n---\nname: client\nrun: echo asked\n",
    "storage.yaml": "volumes: {~/scratch: experiments}\nfile_mounts: {~/bucket: s3://datasets}\n"
    "run: cat ~/bucket/data >> ~/scratch/lines; cat ~/scratch/lines\n",
    "pool.yaml": "name: warm\npool: {workers: 1}\nenvs: {MODEL: tiny}\nsetup: echo loaded\n",
    "service.yaml": SERVICE,
    "project/data": "copied\n",
    "rows.csv": "model,size\nsmall,1\nlarge,2\n",
    "lines.txt": "first\nsecond\n",
}
# These keep the machine's own boot and cgroups out of the state.
BEFORE_THE_CUT = {"HEADLET_BOOT_ID": "before-the-cut", "HEADLET_CGROUPS": "false"}
BUCKETS = {"HEADLET_BUCKETS": f"s3://datasets={LAB}/alice/work/project"}
SHARED_HOME = {"HEADLET_HOME": f"{LAB}/root/shared"}


def add_first_features(headlet: Shell) -> None:
    """Those of 069442f. It leaves the queue paused."""
    headlet.write(FILES)
    headlet("run --name done --key once -c 'echo hello'")
    headlet("run --name failed --retries 1 --retry-delay 1ms -c 'echo try $HEADLET_ATTEMPT; exit 3'", code=3)
    headlet("run --name killed -c 'kill -KILL $$'", code=137)
    headlet("submit --name late --timeout 50ms -- sleep 300")
    headlet("submit --name skipped --after failed -- true")
    headlet("submit --name sweep --array 1-3 -c 'echo $HEADLET_ARRAY_INDEX; [ $HEADLET_ARRAY_INDEX != 2 -o -e fixed ]'")
    headlet("run pipeline.yaml")
    headlet("run parallel.yaml")
    headlet("run task.yaml --secret TOKEN=hidden")
    headlet("pool apply pool.yaml")
    headlet("run --name pooled --pool warm -c 'echo $MODEL'")
    headlet("serve up service.yaml")
    headlet("wait late skipped sweep", code=1)
    headlet("autostop --idle 24h --stop-command true --hook true")

    headlet("submit --name retrying --retries 1 --retry-delay 4m -c 'exit 5'")
    headlet.await_job("retrying", "retry_at")
    headlet("submit --name running --gpus 1 --retries 1 -c 'echo began; [ $HEADLET_ATTEMPT = 2 ] || sleep 300'")
    eventually("the job's output", lambda: headlet("logs running"))

    headlet("pause")
    headlet("cancel " + headlet("submit --name cancelled -- true"))
    headlet(
        "submit --name queued --priority 5 --env A=plain --secret B=hidden --timeout 1h --grace 5s --kill-mode group"
        " --setup 'echo setup' --cleanup 'echo cleanup' -c 'echo $A $B'"
    )
    headlet("submit --name queued-task task.yaml --secret TOKEN=kept")
    headlet("submit --name queued-sweep --array 1-3%1 -c 'echo $HEADLET_ARRAY_INDEX'")
    headlet("submit --name queued-pipeline pipeline.yaml")
    headlet("submit --name queued-pooled --pool warm -c 'echo $MODEL'")
    headlet("submit --name follower --after queued -- echo followed")


def add_later_features(headlet: Shell) -> None:
    """Those that came with cc43bc7. The queue must be running."""
    headlet.write(FILES)
    headlet("run --name grid --each lr=1,2 --each seed=7 -- echo {lr}-{seed}")
    headlet("wait " + headlet("rerun grid --name grid-again --memory 1GB"))
    headlet("run --name stored storage.yaml")
    headlet("run --name piped --stdin -- cat <<<fed")
    headlet("run --name tied --tied -- true")
    headlet("run --name capped --log-limit 64KB -- seq 40000")
    call = "python3 -c 'import headlet; future = headlet.Executor(cpus=1, name=\"{}\").submit(sum, [1, 2]); {}'"
    headlet.run(call.format("called", "future.result()"))

    # The rest wait for a job that is held.
    headlet("submit --name gate --after-any $(headlet submit --name opener -- sleep 300) -- true")
    headlet("hold gate")
    headlet("cancel opener")
    later = "submit --after gate --name"
    headlet(f"{later} queued-grid --each lr=1,2 --max-running 1 --output 'out/{{lr}}.log' -- echo rate-{{lr}}")
    headlet(f"{later} queued-rows --each-row rows.csv -- echo {{model}}-{{size}}")
    headlet(f"{later} queued-lines --each-line lines.txt -c 'echo $HEADLET_ITEM'")
    headlet(f"{later} queued-storage storage.yaml")
    headlet(f"{later} queued-terminal --tty -c 'test -t 0 && echo terminal'")
    headlet(f"{later} queued-snapshot --snapshot --cwd project -- cat data")
    headlet(f"{later} queued-hook --secret WORD=hush --on-end 'echo $HEADLET_STATE $WORD > told' -- echo hooked")
    headlet.run(
        f"umask 027; ulimit -n 500; headlet {later} queued-options --preemptible --gpus 0.5 --timeout 1h --warn USR1@1m"
        " --kill-mode main --leftovers wait --strict --retries 1 --retry-on 75 -c 'umask; ulimit -n'"
    )
    headlet("edit queued-options --timeout 2h --priority 3")
    headlet.run(call.format("queued-call", "").replace("cpus=1", 'after="gate"'))
    headlet("hold " + headlet(f"{later} contained --image tiny -- true"))


def start_shared_agent(root: Shell) -> None:
    root.start("exec headlet agent --shared --listen 127.0.0.1:7070 >/dev/null 2>&1")
    eventually("the shared agent", lambda: root.attempt("headlet info").returncode == 0)


def make_shared(version: Version) -> dict[str, Any]:
    root = Shell(version, "root", BEFORE_THE_CUT | SHARED_HOME)
    start_shared_agent(root)
    answers = {}
    for user in (Shell(version, "alice"), Shell(version, "bob")):
        user.write(FILES)
        user("run --name done --key once -- id -un")
        user("run task.yaml --secret TOKEN=hidden")
        user("serve up service.yaml")
        user("submit --name running --retries 1 -c 'id -un; [ $HEADLET_ATTEMPT = 2 ] || sleep 300'")
        eventually("the job's output", lambda user=user: user("logs running"))
        user("submit --name queued-task --after running task.yaml --secret TOKEN=$(id -un)")
        answers[user.user] = read_jobs(user, f"--user {user.user}") | {"token": user("token")}
    root("pause")
    return answers


def read_jobs(headlet: Shell, choice: str = "") -> dict[str, Any]:
    """What the commands say of the jobs that a power cut leaves as they are."""
    jobs = [job for job in headlet.json(f"queue --all {choice}") if job["state"] != "running"]
    answers = {}
    for job in jobs:
        for command in [f"status {job['id']}", *([f"queue {job['id']} --all"] if job["members"] else [])]:
            answers[f"{command} --json"] = headlet.json(command)
        answers[f"logs {job['id']} --tail 20"] = headlet(f"logs {job['id']} --tail 20")
    return answers


def read(headlet: Shell) -> dict[str, Any]:
    return {
        "jobs": read_jobs(headlet),
        "autostop": headlet.json("autostop")["rule"],
        "endpoint": headlet.json("serve status web")["endpoint"],
    }
