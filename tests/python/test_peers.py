"""The real programs that people drive it from."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import dask
import headlet
import numpy
import pytest

from harness import EXAMPLES, script, until


def run(*command, succeeds=True):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


@pytest.mark.parametrize("options", [{"max_workers": 2}, {"cpus": 1}])
def test_dask(options):
    total = dask.delayed(sum)([dask.delayed(lambda n: n * n)(n) for n in range(4)])
    with headlet.Executor(**options) as pool:
        value, pid = dask.compute(total, dask.delayed(os.getpid)(), scheduler=pool)
    assert value == 14
    assert pid != os.getpid()


def test_forked_workers_draw_different_numbers_from_numpy():
    with headlet.Executor(0, burst_workers=1, preload=["numpy.random"]) as pool:
        assert len({pool.submit(numpy.random.rand).result() for _ in range(3)}) == 3


def test_a_function_from_a_notebook():
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in [
            "import headlet; pool = headlet.Executor(1); rate = 2",
            "def f(n): return n * rate",
            "print(pool.submit(f, 1).result())",
            "def f(n): return n + rate",
            "rate = 5; print(pool.submit(f, 1).result())",
        ]:
            shell.run_cell(cell).raise_error()
    """
    assert script(source) == "2\n6\n"


def test_optuna():
    rate, loss = map(float, run(sys.executable, EXAMPLES / "optuna_study.py").rpartition("best:")[2].split())
    assert loss == (rate - 0.3) ** 2
    assert [(each.name, each.state) for each in headlet.jobs(all=True)] == [("train", "succeeded")] * 8


@pytest.fixture
def sweep():
    shutil.copytree(EXAMPLES / "hydra", ".", dirs_exist_ok=True)
    return [sys.executable, "train.py", "-m", "hydra/launcher=headlet"]


def test_a_hydra_sweep_is_one_array(sweep):
    printed = run(*sweep, "lr=1,2,4", "hydra.launcher.gpus=1", "+hydra.launcher.env={A:b}")
    assert "lr 1 gives 1.00\nlr 2 gives 0.50\nlr 4 gives 0.25\n" in printed
    (array,) = headlet.jobs(all=True)
    assert (array.name, array.state) == ("train", "succeeded")
    assert [(each.values["overrides"], len(each.gpus)) for each in array.job.members()] == [
        (f"lr={lr}", 1) for lr in (1, 2, 4)
    ]
    assert headlet.result(f"{array.id}.1").return_value == 0.5
    assert [each.read_text() for each in sorted(Path().glob("multirun/*/*/*/.hydra/config.yaml"))] == [
        f"lr: {lr}\n" for lr in (1, 2, 4)
    ]


def test_a_hydra_run_that_raises_fails_its_element_and_the_sweep(sweep):
    assert "ZeroDivisionError" in run(*sweep, "lr=0,1", succeeds=False)
    assert [each.state for each in headlet.Job(1).members()] == ["failed", "succeeded"]


def test_ctrl_c_cancels_a_hydra_sweep(sweep):
    run("headlet", "pause")
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([*sweep, "lr=1,2"], stdout=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        assert any("Launched 2 runs" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
    until(lambda: headlet.Job(1).status().state == "cancelled")


def test_snakemake():
    shutil.copytree(EXAMPLES / "snakemake", "flow")
    os.chdir("flow")
    run("snakemake", "--profile", ".")
    assert Path("total.txt").read_text() == "4\n9\n"
    assert [each.name for each in headlet.jobs(state="succeeded")] == ["square", "square", "total"]


def test_a_type_checker_knows_the_options_and_the_results():
    Path("use.py").write_text(
        "import headlet\n"
        "headlet.submit(['python', 'train.py'], gpus=1, each={'lr': [0.1]}).wait().exit_code\n"
        "headlet.submit('true', retries='two')\n"
        "text: str = headlet.Executor(gpus=1).submit(len, 'abc').result()\n"
    )
    found = run("mypy", "--strict", "use.py", succeeds=False)
    assert [line.split(":")[1] for line in found.splitlines() if ": error:" in line] == ["3", "4"]
