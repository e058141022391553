"""What ranks are given, and what comes back from them."""

import hashlib
import os
import random
import sys
from pathlib import Path

import pytest

from harness import EXAMPLES, SCRATCH
from harness.scripts import PAIR, after, note

# Every rank listens on the address that it was given, and tells the next one who it is.
RING = """
import os, socket, time
rank, addresses = int(os.environ["SKYPILOT_NODE_RANK"]), os.environ["SKYPILOT_NODE_IPS"].split("\\n")
server = socket.create_server((addresses[rank], 7000))
while (out := socket.socket()).connect_ex((addresses[(rank + 1) % len(addresses)], 7000)):
    time.sleep(0.05)
out.sendall(b"%d" % rank)
peer, (address, _) = server.accept()
print(socket.gethostname(), "heard", peer.recv(9).decode(), "from", address)
"""


@pytest.mark.core
def test_ranks_reach_each_other_at_their_addresses(agent, cluster):
    job = agent.submit("--nodes", 3, "--", sys.executable, "-c", RING)
    status = job.finish()
    head, big, small = (node.address for node in cluster.nodes)
    ranks = [{"rank": rank, "address": at, "exit_code": 0, "gpus": []} for rank, at in enumerate([head, big, small])]
    assert (status["nodes"], status["ranks"], status["attempts"][0]["ranks"]) == (3, ranks, ranks)
    assert job.rank_logs() == [
        f"localhost heard 2 from {small}\n",
        f"big heard 0 from {head}\n",
        f"small heard 1 from {big}\n",
    ]


def test_the_example_runs(agent):
    said = agent.call("run", EXAMPLES / "gang.yaml", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert said.returncode == 0, said
    assert "[rank 0] rank 1 has reported\n" in said.stdout


@pytest.mark.core
def test_each_rank_gets_its_variables_over_its_nodes(agent, cluster):
    show = "env -0 | tr '\\n\\0' ' \\n'"
    callers = {"CALLERS": "a 'b' $c \udcff", "RAY_CALLERS": "x", "LARGE": "x" * 120_000}
    job = agent.submit(*PAIR, "--secret", "TOKEN=hush", "--setup", f"{show} | sed 's/^/setup:/'", "-c", show, **callers)
    job.finish()
    addresses = f"{cluster.head.address} {cluster.big.address}"
    for rank, (node, log) in enumerate(zip(cluster.nodes, job.rank_logs(), strict=False)):
        seen = dict(line.split("=", 1) for line in log.splitlines() if "=" in line)
        expected = {
            "SKYPILOT_NODE_RANK": str(rank),
            "SKYPILOT_NODE_IPS": addresses,
            "SKYPILOT_NUM_NODES": "2",
            "SKYPILOT_NUM_GPUS_PER_NODE": "0",
            "CUDA_VISIBLE_DEVICES": "",
            "setup:SKYPILOT_SETUP_NODE_RANK": str(rank),
            "setup:SKYPILOT_SETUP_NODE_IPS": addresses,
            "HEADLET_JOB_ID": job.id,
            "CALLERS": callers["CALLERS"],
            "TOKEN": "hush",
            "RAY_CALLERS": None,
            "HOME": str(node.home),
            "TMPDIR": str(node.tmp),
            "NODE_NAME": node.name,
            # The caller's directory is only on the head.
            "PWD": str(node.home if rank else agent.folder),
        }
        assert {name: seen.get(name) for name in expected} == expected
        assert not [name for name in seen if name.startswith("HEADLET_PLAN")]


def test_no_rank_runs_until_all_are_set_up_and_what_setup_starts_stays(agent):
    setup = f"""(setsid sleep 600 & echo $! >"$TMPDIR/daemon"); {note("setup")}
        [ $SKYPILOT_SETUP_NODE_RANK = 0 ] || {{ {after("go")}; {note("late")}; }}"""
    run = f'[ -e "$NOTES/late-1" ] && kill -0 $(cat "$TMPDIR/daemon") && pwd && {note("run")} && {after("end")}'
    job = agent.submit(*PAIR, "--setup", setup, "-c", run, cwd=SCRATCH)
    job.until_noted("setup-0", "setup-1")
    assert job.status()["state"] == "setting_up"
    job.note("go")
    job.until_noted("run-0", "run-1")
    job.until("it was running", lambda: job.status()["state"] == "running")
    job.note("end")
    job.finish()
    assert job.rank_logs() == [f"{SCRATCH}\n"] * 2


@pytest.mark.core
def test_the_workdir_reaches_each_node_as_it_was_at_submit(agent, cluster, tmp_path):
    workdir, data = tmp_path / "work", random.Random(0).randbytes(20 << 20)
    (workdir / "a folder").mkdir(parents=True)
    (workdir / "a folder" / "data").write_bytes(data)
    (workdir / "link").symlink_to("a folder/data")
    (workdir / "train").write_text("#!/bin/sh\nsha256sum <link; readlink link; cat ~/mounted; pwd; echo done >output\n")
    (workdir / "train").chmod(0o755)
    (tmp_path / "extra").write_text("extra\n")
    mounts = f"file_mounts:\n  ~/mounted: {tmp_path}/extra"
    task = f"num_nodes: 2\nresources: {{cpus: 2}}\nworkdir: {workdir}\n{mounts}\nrun: ./train\n"
    (tmp_path / "task.yaml").write_text(task)
    job = agent.submit(tmp_path / "task.yaml")
    (workdir / "train").write_text("exit 1")
    status = job.finish()
    on_head, on_big = (log.splitlines() for log in job.rank_logs())
    assert on_head[:3] == on_big[:3] == [f"{hashlib.sha256(data).hexdigest()}  -", "a folder/data", "extra"]
    assert on_head[3] == status["cwd"]
    assert Path(on_big[3]).is_relative_to(cluster.big.home / "headlet_ranks")
    assert [Path(lines[3], "output").read_text() for lines in (on_head, on_big)] == ["done\n"] * 2


def test_logs_stream_marked_and_one_rank_can_be_shown_alone(agent):
    script = f"""echo first >&2; {after("go")}
        seq 300000; printf '1%%\\r2%%\\r\\n\\377\\0\\n\\n[rank 0] quoted\\nno end'"""
    job = agent.submit(*PAIR, "-c", script)
    job.until("both had written", lambda: sorted(job.log().splitlines()) == ["[rank 0] first", "[rank 1] first"])
    job.note("go")
    job.finish()
    numbers = "".join(f"{number}\n" for number in range(1, 300_001))
    expected = f"first\n{numbers}1%\r2%\r\n\udcff\0\n\n[rank 0] quoted\nno end\n"
    assert [log == expected for log in job.rank_logs()] == [True, True]
    assert {line[:9] for line in job.log().splitlines()} == {"[rank 0] ", "[rank 1] "}


def test_a_rank_that_succeeds_does_not_end_the_others(agent):
    script = f"[ $SKYPILOT_NODE_RANK = 0 ] && {{ echo early; exit; }}; {after('go')}; echo late"
    job = agent.submit(*PAIR, "-c", script)
    job.until("rank 0 had ended", lambda: "early" in job.log())
    job.note("go")
    assert [rank["exit_code"] for rank in job.finish()["ranks"]] == [0, 0]
    assert job.rank_logs() == ["early\n", "late\n"]


def test_a_retry_starts_the_whole_gang_again_with_its_checkpoints(agent, tmp_path):
    script = f"""echo "attempt $HEADLET_ATTEMPT:" $(ls); [ -e checkpoint ] && exit
        touch checkpoint; {note("up")}; [ $SKYPILOT_NODE_RANK = 1 ] || sleep 600; {after("up-0")}; exit 9"""
    job = agent.submit(*PAIR, "--snapshot", "--retries", 1, "--retry-delay", "1ms", "-c", script, cwd=tmp_path)
    attempts = job.finish()["attempts"]
    assert [[rank["exit_code"] for rank in attempt["ranks"]] for attempt in attempts] == [[143, 9], [0, 0]]
    assert job.rank_logs() == ["attempt 1:\nattempt 2: checkpoint\n"] * 2


def test_each_rank_mounts_its_storage_and_unmounts_it(agent, tmp_path):
    (tmp_path / "seed").mkdir()
    (tmp_path / "seed/data").write_text("seeded\n")
    (tmp_path / "task.yaml").write_text(
        "num_nodes: 2\nfile_mounts: {~/ckpt: {name: ranks, source: seed}}\n"
        "setup: touch ~/ckpt/$SKYPILOT_NODE_RANK\nrun: cat ~/ckpt/data; ls ~/ckpt/$SKYPILOT_NODE_RANK >/dev/null\n"
    )
    job = agent.submit("task.yaml", cwd=tmp_path)
    job.finish()
    assert job.rank_logs() == ["seeded\n"] * 2
    storage = agent.folder / "state/storage"
    assert sorted(path.name for path in (storage / "ranks").iterdir()) == ["0", "data"], "each node has its own"
    assert list(storage.glob(".work/job-*")) == []


def test_work_that_a_rank_only_starts_is_waited_for(agent):
    job = agent.submit(*PAIR, "-c", f"({after('go')}; {note('done')}) & {note('up')} & disown")
    job.until_noted("up-0", "up-1")
    job.note("go")
    job.finish()
    assert job.noted() >= {"done-0", "done-1"}
