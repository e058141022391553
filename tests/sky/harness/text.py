"""Reads what the CLI prints."""

import re

_ACCIDENTS = [
    (r"sky-\d{4}(-\d+){6}", "sky-TIMESTAMP"),
    (r"\b(a few|an?|\d+) (sec|second|min|minute)s? ago", "AGO"),
    (r"(?<= )(< 1s|(\d+m )?\d+s|\d+m(?!\S| \())(?=  +\dx)", "DURATION"),
    (r"pid=\d+", "pid=PID"),
    (r"\b10\.0\.0\.\d+", "ADDRESS"),
    # The API server's own remark, when a tunnel that it opened earlier has closed.
    (r"Failed to connect to tunnel on port .*\n", ""),
    # A table's padding follows its widest cell.
    (r" {2,}", "  "),
]


def steady(text: str) -> str:
    """Without what differs from run to run. Colours stay, since they are part of a log."""
    for accident, replacement in _ACCIDENTS:
        text = re.sub(accident, replacement, text)
    return text


def plain(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def job_id(text: str) -> int:
    found = re.search(r"(?:Job submitted, ID|Managed Job ID): (\d+)", plain(text))
    assert found, text
    return int(found[1])


def row(text: str, name: str) -> list[str]:
    """The cells of the first row of a table that has this name in one."""
    rows = (re.split(r" {2,}", line.strip()) for line in plain(text).splitlines())
    return next((cells for cells in rows if name in cells), [])
