"""Someone with the `sky` CLI and its API server, on a machine of their own."""

import enum
import json
import shlex
from pathlib import Path
from typing import Any
from xmlrpc.client import ServerProxy

from harness.cloud import Cloud
from harness.journal import Outcome, recorded
from harness.layout import HEADLET, PAYLOAD, WHEEL
from harness.waiting import DEADLINE, until

_CLI_PORT = 8000


class Mode(enum.StrEnum):
    """How the API server talks to a head node."""

    SSH = "ssh"
    GRPC = "grpc"

    @property
    def variables(self) -> dict[str, str]:
        # The CLI sends its SKYPILOT_ variables with each request, so one API server does for both modes.
        return {"SKYPILOT_ENABLE_GRPC": str(int(self is Mode.GRPC))}


class Operator:
    def __init__(self, cloud: Cloud, name: str) -> None:
        self.machine = cloud.new_machine(name)
        controller = {"controller": {"resources": {"infra": "do", "instance_type": "plain"}}}
        self.write_yaml(".sky/config.yaml", {"allowed_clouds": ["do"], "jobs": controller, "serve": controller})

    def __enter__(self) -> "Operator":
        self.machine.boot()
        self.machine.write("cli.py", (PAYLOAD / "preloaded_cli.py").read_text())
        self.machine.run(f"setsid --fork python cli.py {_CLI_PORT} {DEADLINE} >cli.log 2>&1")
        self.machine.run("sky api start")
        until("the CLI is loaded", lambda: self.machine.listens_on(_CLI_PORT))
        return self

    def __exit__(self, *_: object) -> None:
        self.machine.halt()

    def with_plugin(self, binary: Path | None = None) -> "Operator":
        """Names headlet's plugin for the API server, which must not have started."""
        binary = binary or (None if WHEEL else HEADLET)
        plugin = {"class": "headlet.skypilot.Plugin", "parameters": {"binary": str(binary)} if binary else {}}
        self.write_yaml(".sky/plugins.yaml", {"plugins": [plugin]})
        return self

    def write_yaml(self, path: str, content: object) -> None:
        self.machine.write(path, json.dumps(content))

    def attempt(self, mode: Mode, arguments: str) -> Outcome:
        cli: Any = ServerProxy(f"http://{self.machine.address}:{_CLI_PORT}", use_builtin_types=True)
        label = f"{self.machine.name}, {mode}: sky {arguments}"
        return recorded(label, lambda: cli.sky(shlex.split(arguments), mode.variables))

    def sky(self, mode: Mode, arguments: str) -> str:
        outcome = self.attempt(mode, arguments)
        assert outcome.code == 0, f"`sky {arguments}` gave {outcome.code}:\n{outcome.text}"
        return outcome.text

    def sky_from_cold(self, mode: Mode, arguments: str) -> str:
        """In a process of its own, as from a shell: this is the one to time."""
        variables = " ".join(f"{name}={value}" for name, value in mode.variables.items())
        return self.machine.run(f"{variables} sky {arguments}")
