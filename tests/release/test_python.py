"""The last release's Python programs work with today's package."""

import re
import sys
from pathlib import Path

import pytest

import manual
from harness import Shell, eventually

# What the docs leave to the reader.
READERS_OWN = """
import headlet, optuna
study, texts = optuna.create_study(), ["a", "bc"]
train, score, load_model = (lambda lr: 2 * lr), len, (lambda: None)
"""


@pytest.fixture
def python(new):
    """Root's shell, since other users may be unable to reach the suite's environment."""
    path = f"{new.version.binary.parent}:{Path(sys.executable).parent}:/usr/bin:/bin"
    shell = Shell(new.version, "root", {"PATH": path})
    manual.furnish(shell)
    shell.write({"train.py": "print('trained')"})
    yield shell
    shell.attempt("headlet shutdown --cancel")


def run_blocks(python, page, then):
    python.write({"program.py": "\n".join([READERS_OWN, *manual.blocks(page, "python"), then])})
    return python.run("python program.py")


def test_the_readmes_program(python):
    assert run_blocks(python, "README.md", "print(losses, job.wait().state)") == "[0.002, 0.0002] succeeded"


def test_the_manuals_programs(python):
    assert run_blocks(python, "docs/python.md", "print(scores, len(study.trials))").splitlines() == [
        "trained",
        "[({'lr': '0.1'}, 'succeeded'), ({'lr': '0.01'}, 'succeeded')]",
        "0.2",
        "[1, 2] 40",
    ]


def test_the_manuals_errors_are_there(python):
    names = re.findall(r"`([A-Z]\w+)`", re.search(r"Errors derive from .*?\. ", manual.text("docs/python.md"), re.S)[0])
    python.run(f"python -c 'from headlet import {', '.join(names)}, JobFailed, WorkerDied, CallTimedOut, RemoteError'")


def test_a_trainer_saves_as_the_manual_shows(python):
    own = """import pathlib, signal, sys, time, types
torch = types.SimpleNamespace(save=lambda _, name: pathlib.Path(name).touch())
loader, state = range(10_000), dict
def step(batch): pathlib.Path("began").touch(); time.sleep(0.02)
"""
    python.write({"train.py": own + manual.blocks("docs/pytorch.md", "python")[0]})
    job = python("submit --kill-mode main -- python train.py")
    eventually("a step", (python.work / "began").exists)
    python(f"cancel {job}")
    assert (python.work / "checkpoint.pt").exists()


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("python jobs.py", "hello from job 1\njob 2 gave 5050\n[0, 1, 4, 9, 16]"),
        ("python optuna_study.py", "best:"),
        ("cd hydra; python train.py -m hydra/launcher=headlet hydra.launcher.gpus=1 lr=1,2,3", "lr 3 gives 0.33"),
        ("cd snakemake; snakemake --profile .; cat total.txt", "4\n9"),
    ],
)
def test_an_example(python, command, printed):
    assert printed in python.run(f"cd examples/python; {command}")


def test_the_grpc_example(python):
    assert python.run("headlet queue >/dev/null; python examples/client.py") == "hello from job 1"
