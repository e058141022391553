"""The program of a queued call's job."""

from __future__ import annotations

import pickle
import sys
import traceback
from pathlib import Path

from headlet._functions import queued
from headlet._functions.runner import Runner
from headlet._jobs import this_job


def _in_snapshot(entry: str, copied: str | None) -> str:
    """With a snapshot, the user's modules come from the copy too."""
    if copied is None or not Path(entry).is_relative_to(copied):
        return entry
    copy = Path(entry).relative_to(copied).absolute()
    return str(copy) if copy.exists() else entry


def main(folder: Path) -> int:
    job = this_job()
    if not (folder / "call").exists():
        sys.exit("headlet: this call has succeeded or been pruned, so its arguments are gone; submit it again")
    queued.mark_in_use(folder, job)
    # An earlier attempt's exception must not pass for this one's.
    queued.outcome_file(folder, job).unlink(missing_ok=True)
    with (folder / "call").open("rb") as file:
        path, sys.argv, copied, initializer = pickle.load(file)
        sys.path = [_in_snapshot(entry, copied) for entry in path]
        runner = Runner(keeps_outcomes=True)
        error, outcome = runner.run(initializer, is_initializer=True) if initializer else (None, b"")
        if error is None:
            error, outcome = runner.run(file.read())
    if error is not None:
        traceback.print_exception(type(error), error, error.__traceback__)
    with queued.durable_file(queued.outcome_file(folder, job)) as file:
        file.write(outcome)
    return 0 if error is None else queued.RAISED


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
