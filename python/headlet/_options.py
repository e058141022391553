"""A job's options as keywords, and their spelling as flags. The binary judges their values."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Union

from ._errors import InvalidInput

if TYPE_CHECKING:
    from ._jobs import Job

Duration = Union[float, str, timedelta]
"""A number is seconds, and text is as on the command line: `"1h30m"`."""
Path = Union[str, "os.PathLike[str]"]
Command = Union[str, "os.PathLike[str]", Sequence[Union[Path, float]]]


class CallOptions(TypedDict, total=False):
    """The options of `headlet submit` that a function's call takes too. `headlet submit --help` explains each."""

    name: str | None
    env: Mapping[str, object] | Sequence[str] | None
    secret: Mapping[str, str] | Sequence[str] | None
    cwd: Path | None
    snapshot: bool
    clean_env: bool
    output: Path | None
    on_end: str | None
    setup: str | None
    cleanup: str | None
    strict: bool
    log_limit: str | None
    cpus: float | None
    memory: str | float | None
    gpus: str | float | None
    pool: str | None
    priority: int | None
    preemptible: bool
    after: Job | int | str | Sequence[Job | int | str] | None
    after_any: Job | int | str | Sequence[Job | int | str] | None
    timeout: Duration | None
    grace: Duration | None
    kill_mode: Literal["auto", "tree", "group", "main"] | None
    warn: str | None
    leftovers: Literal["auto", "kill", "wait"] | None
    retries: int | None
    retry_delay: Duration | None
    retry_on: int | str | Sequence[int | str] | None
    tied: bool


class JobOptions(CallOptions, total=False):
    """All the options of `headlet submit`."""

    key: str | None
    tty: bool
    image: str | None
    nodes: int | None
    each: Mapping[str, Iterable[object]] | None
    each_line: Path | Iterable[object] | None
    each_row: Path | Iterable[Mapping[str, object]] | None
    array: str | range | None
    max_running: int | None


_DURATIONS = {"timeout", "grace", "retry_delay", "since"}


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            import difflib

            hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, known, n=1))
            raise TypeError(f"there is no option {name!r} here{hint}")


def duration(value: Duration) -> str:
    if isinstance(value, str):
        return value
    return f"{(value.total_seconds() if isinstance(value, timedelta) else value) * 1000:.0f}ms"


def flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [f"{flag}={text}" for text in _values(name, value)]
    return words


def _values(name: str, value: Any) -> list[str]:
    if name in _DURATIONS:
        return [duration(value)]
    if name == "array" and isinstance(value, range):
        return [_indexes(value)]
    if name == "array" and isinstance(value, int):
        raise InvalidInput(f"array={value} could be an index or a count; write array=range({value})")
    if isinstance(value, Mapping):
        return [f"{key}={_text(item)}" for key, item in value.items()]
    return [_text(item) for item in value] if _is_several(value) else [_text(value)]


def _indexes(indexes: range) -> str:
    if not indexes:
        raise InvalidInput(f"array={indexes} has no indexes")
    first, last = sorted((indexes[0], indexes[-1]))
    return f"{first}-{last}:{abs(indexes.step)}"


def _is_several(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes))


def _text(value: object) -> str:
    if value is None:
        raise InvalidInput("None is among a job's arguments or values, which are text; leave it out, or write ''")
    return os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)


def submission(command: Command, options: Mapping[str, Any]) -> tuple[list[str], bytes]:
    """The arguments and the stdin of `headlet python submit`."""
    check_names(options, JobOptions.__annotations__)
    rest = {name: value for name, value in options.items() if value is not None}
    secret = rest.pop("secret", [])
    sweep = [_column(name, values) for name, values in rest.pop("each", {}).items()]
    if _is_several(rest.get("each_line")):
        sweep.append(_column("HEADLET_ITEM", rest.pop("each_line")))
    if _is_several(rest.get("each_row")):
        sweep.append(_table(list(rest.pop("each_row"))))
    if options.get("each") == {} or not all(axis["values"] for axis in sweep):
        raise InvalidInput("the sweep has no values, so nothing would run; write each={'lr': [0.1, 0.01]}")
    extras = {
        "secrets": _values("secret", secret),
        "sweep": sweep,
        "tied_to": os.getpid() if rest.pop("tied", False) else None,
    }
    return flags(rest) + _work(command), f"{json.dumps(extras)}\n".encode()


def _column(name: str, values: Any) -> dict[str, list[str]]:
    if not _is_several(values):
        raise InvalidInput(f"the values of {name} must be a list, such as [{values!r}]")
    return {"names": [name], "values": [_text(value) for value in values]}


def _table(rows: list[Mapping[str, object]]) -> dict[str, list[str]]:
    names = list(rows[0]) if rows else []
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping) or row.keys() != set(names):
            raise InvalidInput(f"row {number} of `each_row` must be a dict with the same names as the others")
    return {"names": names, "values": [_text(row[name]) for row in rows for name in names]}


def _work(command: Command) -> list[str]:
    if isinstance(command, os.PathLike):
        return [os.path.abspath(command)]
    if isinstance(command, str):
        is_task_file = command.endswith((".yaml", ".yml")) and (" " not in command or os.path.isfile(command))
        return [os.path.abspath(command)] if is_task_file else ["-c", command]
    if callable(command):
        raise InvalidInput("headlet.submit runs a program; for a function, use headlet.Executor(cpus=1).submit")
    if not command:
        raise InvalidInput("the command is empty; give a program, as in ['python', 'train.py']")
    return ["--", *map(_text, command)]
