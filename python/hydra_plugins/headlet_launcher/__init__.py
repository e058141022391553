"""`hydra/launcher=headlet`: submits a sweep as one array, shows its output, and hands the results to the sweeper."""

# Annotations are not postponed here: Hydra runs this file before it is in `sys.modules`, where `dataclass` would look.
import functools
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

from headlet._jobs import cancelled_by_ctrl_c, this_job
from headlet._watcher import hold
from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

log = logging.getLogger(__name__)


@dataclass
class HeadletLauncherConfig:
    """Options of `headlet submit`, for each run. `+hydra.launcher.NAME=…` adds any other."""

    _target_: str = "hydra_plugins.headlet_launcher.HeadletLauncher"
    name: Optional[str] = "${hydra.job.name}"
    cpus: Any = None
    memory: Any = None
    gpus: Any = None
    timeout: Any = None
    retries: Optional[int] = None
    priority: Optional[int] = None
    max_running: Optional[int] = None


ConfigStore.instance().store(group="hydra/launcher", name="headlet", node=HeadletLauncherConfig, provider="headlet")


class HeadletLauncher(Launcher):  # type: ignore[misc, unused-ignore]
    def __init__(self, **options: Any) -> None:
        self._options = options

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context = hydra_context
        self._task = task_function
        self._config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        # Hydra imports this file in every program, and most never launch.
        from headlet._errors import HeadletError
        from headlet._functions import queued

        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        runs = [list(overrides) for overrides in job_overrides]
        # Composed now, so that editing the files changes no run that still waits.
        configs = [self._compose(overrides, initial_job_idx + index) for index, overrides in enumerate(runs)]
        shown = [" ".join(filter_overrides(overrides)) for overrides in runs]
        options = {**self._options, "each": {"overrides": shown}}
        work = functools.partial(_run_element, self._context, self._task, Singleton.get_state(), configs)
        folder = queued.write_call(queued.calls_folder(), (work, (), {}), None, options)
        job = queued.submit_call(folder, options)
        with cancelled_by_ctrl_c(job):
            if options.get("tied"):
                hold(str(job))
            log.info(f"Launched {len(runs)} runs as headlet job {job}; `headlet queue {job}` lists them")
            try:
                for line in job.logs(follow=True):
                    sys.stdout.write(line)
                    sys.stdout.flush()
            except HeadletError as error:
                # The runs' results do not come through the log.
                log.warning(error)
            job.wait()
        return [
            _returned(functools.partial(queued.collect, folder, each), run) for each, run in zip(job.members(), runs)
        ]

    def _compose(self, overrides: list[str], number: int) -> DictConfig:
        config: DictConfig = self._context.config_loader.load_sweep_config(self._config, overrides)
        with open_dict(config):
            config.hydra.job.num = number
        return config


def _run_element(context: HydraContext, task: TaskFunction, state: Any, configs: list[DictConfig]) -> JobReturn:
    Singleton.set_state(state)
    setup_globals()
    me = this_job()
    config = configs[me.member or 0]
    with open_dict(config):
        config.hydra.job.id = str(me)
    returned = run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    # For a run that failed this raises, so that its element fails too, and can be retried.
    _ = returned.return_value
    return returned


def _returned(collect: Callable[[], JobReturn], overrides: list[str]) -> JobReturn:
    try:
        returned = collect()
    except (Exception, SystemExit) as error:
        # Hydra reports only the first.
        log.error(f"The run with {' '.join(filter_overrides(overrides))} failed: {error!r}")
        returned = JobReturn(overrides=filter_overrides(overrides), status=JobStatus.FAILED)
        returned.return_value = error
    return returned
