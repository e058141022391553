"""A plugin for SkyPilot's API server, which puts headlet on every head node that the server launches.

In `~/.sky/plugins.yaml`:

    plugins:
      - class: headlet.skypilot.Plugin
        parameters:                     # optional
          binary: /opt/headlet          # by default the wheel's own
          arguments: [--grace, 10s]     # for `headlet skylet`

Controllers get a copy of this file alone, so it imports nothing from its package.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import inspect
import json
import os
import shlex
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sky import provision, sky_logging
from sky.provision import instance_setup
from sky.server import plugin_utils, plugins
from sky.skylet import constants

# Only the loggers under `sky` reach the user and the provisioning log.
logger = sky_logging.init_logger("sky.headlet")

ON_NODE = "~/.sky/bin/headlet"
ON_CONTROLLER = "~/.sky/plugins/headlet"
# A name of its own, so that it cannot clash with the wheel.
CONTROLLER_MODULE = "headlet_plugin"
# ELF's numbers, and `uname -m`'s names.
MACHINES = {62: "x86_64", 183: "aarch64"}
NEEDS_UPLOAD = 97
BASH_NOISE = ("bash: cannot set terminal process group", "bash: no job control")


class Plugin(plugins.BasePlugin):  # type: ignore[misc]
    def __init__(self, binary: str | None = None, arguments: str | Sequence[object] = ()) -> None:
        self.binary = binary
        self.arguments = shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))

    @property
    def name(self) -> str:
        return "headlet"

    def install(self, extension_context: object) -> None:
        try:
            wrap(instance_setup, "start_skylet_on_head_node", self.start_skylet)
            wrap(plugin_utils, "get_filtered_plugins_config_path", self.controller_config)
            wrap(plugin_utils, "get_plugin_mounts_and_commands", self.controller_setup)
        except AttributeError as error:
            logger.warning(f"headlet's plugin does not know this version of SkyPilot: {error}")

    def find_binary(self) -> Path:
        if self.binary:
            return Path(self.binary).expanduser().resolve(strict=True)
        for file in importlib.metadata.files("headlet") or ():
            if file.name == "headlet":
                return Path(str(file.locate())).resolve(strict=True)
        raise FileNotFoundError("the wheel has no binary; set the plugin's `binary` parameter")

    # Head nodes

    def start_skylet(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only installs the hook. That turns the original's command into the take-over, in skylet's environment."""
        try:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            cluster = given["cluster_info"]
            self.equip(provision.get_command_runners(cluster.provider_name, cluster, **given["ssh_credentials"])[0])
        except Exception as error:
            logger.warning(f"headlet was not installed on the head node, so SkyPilot goes on without it: {error}")
        return original(*args, **kwargs)

    def equip(self, head: Any) -> None:
        binary = self.find_binary()
        image = binary.read_bytes()
        machine = MACHINES.get(int.from_bytes(image[18:20], "little"))
        if not image.startswith(b"\x7fELF") or not machine:
            raise ValueError(f"{binary} is not a Linux program for {' or '.join(MACHINES.values())}")
        install = (
            f"{constants.ACTIVATE_SKY_REMOTE_PYTHON_ENV}; "
            f"timeout 120 {ON_NODE} skylet --install --later {shlex.join(self.arguments)} </dev/null"
        )
        if run(
            head,
            f'[ "$(uname -m)" = {machine} ] || {{ echo "it is built for {machine}, not $(uname -m)" >&2; exit 1; }}; '
            f"mkdir -p {os.path.dirname(ON_NODE)} || exit 1; "
            f"sha256sum {ON_NODE} 2>/dev/null | grep -q {hashlib.sha256(image).hexdigest()} || exit {NEEDS_UPLOAD}; "
            + install,
        ):
            return
        # The old one may be running, and is replaced only by one that runs here.
        upload = f"{ON_NODE}.{uuid.uuid4().hex}"
        head.rsync(str(binary), upload, up=True, stream_logs=False, max_retry=3)
        run(
            head,
            f"chmod 755 {upload} && timeout 120 {upload} --version >/dev/null && mv -f {upload} {ON_NODE} "
            f"|| {{ rm -f {upload}; exit 1; }}; {install}",
        )

    # Controllers launch their workers through an API server of their own, which needs this plugin too.

    def controller_setup(self, original: Callable[[], tuple[dict[str, str], str]]) -> tuple[dict[str, str], str]:
        mounts, commands = original()
        if not self.write_controller_config():
            return mounts, commands
        source = f"{ON_CONTROLLER}/{CONTROLLER_MODULE}.py"
        packages = f"{constants.SKY_PYTHON_CMD} -c 'import sysconfig; print(sysconfig.get_path(\"purelib\"))'"
        # SkyPilot puts the config in place next. One that names a missing module would stop the controller.
        copy = (
            f'(target="$({packages})/{CONTROLLER_MODULE}.py"; cmp -s {source} "$target" || '
            f'{{ cp {source} "$target.$$" && mv -f "$target.$$" "$target"; }}) '
            f"|| rm -f {plugins.REMOTE_PLUGINS_CONFIG_PATH}.tmp"
        )
        ours = {source: os.path.realpath(__file__), f"{ON_CONTROLLER}/headlet": str(self.find_binary())}
        return {**mounts, **ours}, f"{commands}\n{copy}".strip()

    def controller_config(self, original: Callable[[], str | None]) -> str | None:
        return self.write_controller_config() or original()

    def write_controller_config(self) -> str | None:
        """The operator's remote plugins and this one, or None if those should be left as they are."""
        try:
            self.find_binary()
            entries = plugins.get_remote_plugin_packages()
            if any(entry["class"] == f"{__name__}.Plugin" for entry in entries):
                return None
            # Without their wheels, SkyPilot does not send the others.
            if not inspect.unwrap(plugin_utils.get_plugin_mounts_and_commands)()[0]:
                entries = []
            parameters = {"binary": f"{ON_CONTROLLER}/headlet", "arguments": self.arguments}
            entries.append({"class": f"{CONTROLLER_MODULE}.Plugin", "parameters": parameters})
            text = json.dumps({"plugins": entries}).encode()
            path = Path(f"~/.sky/generated/headlet-{hashlib.sha256(text).hexdigest()[:16]}.yaml").expanduser()
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_suffix(f".{uuid.uuid4().hex}")
                # Other plugins' parameters may be secret.
                draft.touch(0o600)
                draft.write_bytes(text)
                draft.replace(path)
            return str(path)
        except Exception as error:
            logger.warning(f"The controller will launch its workers without headlet: {error}")
            return None


def wrap(module: object, name: str, replacement: Callable[..., Any]) -> None:
    """A process may load its plugins more than once, so this replaces an earlier wrapper of ours."""
    original: Any = getattr(module, name)
    # Compared, since another plugin's `functools.wraps` would copy a mere flag.
    if id(getattr(original, "headlet_wrapper", None)) == id(original):
        original = original.__wrapped__

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    vars(wrapper)["headlet_wrapper"] = wrapper
    setattr(module, name, wrapper)


def run(head: Any, command: str) -> bool:
    """False if the node needs the binary first."""
    status, stdout, stderr = head.run(command, stream_logs=False, require_outputs=True, source_bashrc=True)
    if status not in (0, NEEDS_UPLOAD):
        # An interactive bash with no terminal complains first.
        lines = [line for line in (stdout + stderr).splitlines() if not line.startswith(BASH_NOISE)]
        raise RuntimeError(" ".join([*lines[-3:], f"(exit code {status})"]))
    return bool(status == 0)
