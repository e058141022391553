"""Each version does the same work, and today's answers have all that the release's have."""

import json
import re
from collections.abc import Iterator
from typing import Any

from harness import Sandbox, Version, fetch
from history import make_history, read_history

TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
ROUTES = ["", "api/overview", "api/timeline?seconds=60", "api/jobs", "api/jobs/1", "api/jobs/1/log"]


def fields(path: str, value: Any) -> Iterator[str]:
    """Every path in it, and again with its type unless it is null."""
    yield path
    if value is not None:
        yield f"{path}: {TYPES[type(value)]}"
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields(f"{path}.{name}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from fields(f"{path}[]", inner)


def metrics(text: str) -> Iterator[str]:
    yield from re.findall(r"^# TYPE .*", text, re.MULTILINE)
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", text, re.MULTILINE):
        for label in re.findall(r'(\w+)="', labels):
            yield f"{name}{{{label}}}"


def answers(version: Version) -> set[str]:
    with Sandbox(version) as sandbox:
        sandbox.env["HEADLET_HTTP"] = "127.0.0.1:0"
        headlet = sandbox.cli(version)
        make_history(headlet)
        said = read_history(headlet)
        commands = ["info", "doctor", "autostop", "requests --all", "fit --gpus A100:1", "fit task.yaml"]
        commands += [f"check {name}.yaml --secret TOKEN=x" for name in ["task", "pipeline", "service", "pool"]]
        for command in commands:
            said[command] = headlet.json(command)
        said["fit --cpus 99"] = json.loads(headlet("fit --cpus 99 --json", code=1))
        found = {field for command, answer in said.items() for field in fields(f"`{command}` ", answer)}

        # What these routes answer is the page's own affair. One that is gone raises.
        url, _, token = said["info"]["dashboard_url"].partition("?token=")
        for route in ROUTES:
            assert fetch(url + route, token)
        fetch(f"{url}api/jobs/{said['status queued']['id']}/cancel", token, method="POST")
        return found | set(metrics(fetch(f"{url}metrics", token)))


def test_every_json_field_route_and_metric_is_kept(release, today):
    released = answers(release)
    assert {"`status failed` .attempts[].exit_code: number", "headlet_free{resource}"} <= released
    assert sorted(released - answers(today)) == []
