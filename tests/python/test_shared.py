"""On a shared agent. It needs root, and a /run of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from harness import BINARY, until

ALICE, BOB = 1, 2


@pytest.fixture
def homes(state):
    assert not Path("/run/headlet").exists(), "/run is not this test's own"
    with tempfile.TemporaryDirectory() as homes, subprocess.Popen([BINARY, "agent", "--shared"]) as agent:
        try:
            os.chmod(homes, 0o755)
            for user in (ALICE, BOB):
                Path(homes, str(user)).mkdir()
                os.chown(Path(homes, str(user)), user, user)
            # Its socket file is there before it answers. `info` starts no agent, and here finds only the shared one.
            info = {"env": {"HOME": homes}, "capture_output": True}
            until(lambda: subprocess.run([BINARY, "info"], check=False, **info).returncode == 0)
            yield Path(homes)
        finally:
            agent.terminate()
    shutil.rmtree("/run/headlet")


def run_as(user, homes, source):
    home = homes / str(user)
    command = [sys.executable, "-c", "import headlet, os\n" + textwrap.dedent(source)]
    environment = {"HOME": str(home), "PATH": os.environ["PATH"]}
    return subprocess.check_output(
        command, user=user, group=user, extra_groups=[], cwd=home, env=environment, text=True
    )


def test_a_call_runs_as_its_caller_and_its_result_is_theirs_alone(homes):
    calls = """
        for options in {"cpus": 1}, {"max_workers": 1}:
            with headlet.Executor(**options) as pool:
                print(pool.submit(os.getuid).result())
    """
    assert run_as(ALICE, homes, calls) == f"{ALICE}\n{ALICE}\n"
    prying = """
        for pry in headlet.result, lambda id: headlet.Job(id).logs():
            try:
                pry(1)
            except headlet.Forbidden:
                print("forbidden")
    """
    assert run_as(BOB, homes, prying) == "forbidden\nforbidden\n"
    assert run_as(ALICE, homes, "print(headlet.result(1))") == f"{ALICE}\n"
    (folder,) = homes.rglob("call-*")
    assert folder.stat().st_mode & 0o077 == 0
    run_as(ALICE, homes, "assert os.system('headlet prune --yes') == 0")
    assert not folder.exists()
