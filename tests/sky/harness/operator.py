"""Someone with the `sky` CLI and its API server, on a machine of their own."""

import enum
import json
from pathlib import Path

from harness.cloud import Cloud
from harness.layout import HEADLET, WHEEL
from harness.machine import Outcome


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
        self.machine.run("sky api start")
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
        return self.machine.attempt(f"sky {arguments}", **mode.variables)

    def sky(self, mode: Mode, arguments: str) -> str:
        return self.machine.run(f"sky {arguments}", **mode.variables)
