"""The server plugin, with this machine for the head node and common programs for headlet."""

import json
import logging
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from harness.runtime import NEW

if not NEW:
    pytest.skip("the old SkyPilot has no plugins", allow_module_level=True)

from sky import provision
from sky.provision import instance_setup
from sky.server import plugin_utils, plugins
from sky.utils import command_runner

pytestmark = pytest.mark.per_release

PACKAGE = Path(__file__).parents[3] / "python"


class Server(command_runner.LocalProcessCommandRunner, logging.Handler):
    """Loads the plugin, and notes what it does."""

    def __init__(self, home):
        super().__init__()
        logging.Handler.__init__(self, logging.WARNING)
        self.home = home
        self.installed = home / ".sky/bin/headlet"

    def load(self, binary, **parameters):
        entry = {"class": "headlet.skypilot.Plugin", "parameters": {"binary": str(binary), **parameters}}
        config = {"plugins": [entry], "controller_wheel_path": "~/wheels"}
        (self.home / ".sky/plugins.yaml").write_text(json.dumps(config))
        plugins.load_plugins(plugins.ExtensionContext())

    def launch(self):
        self.events, self.said = [], ""
        instance_setup.start_skylet_on_head_node("name", SimpleNamespace(provider_name="any"), {}, None)
        return self.events

    def start_skylet(self, cluster_name, cluster_info, ssh_credentials, launched_resources):
        self.events.append("skylet")

    def run(self, command, source_bashrc, **_):
        command = self._get_command_to_run(command, True, False, 0, source_bashrc, use_login=False)
        done = subprocess.run(command, shell=True, capture_output=True, text=True, start_new_session=True)
        self.said += done.stdout
        return done.returncode, done.stdout, done.stderr

    def rsync(self, source, target, **_):
        self.events.append("upload")
        shutil.copyfile(source, Path(target).expanduser())

    def emit(self, record):
        self.events.append("warning")
        self.warning = record.getMessage()


@pytest.fixture
def server(node, monkeypatch):
    server = Server(node.home)
    monkeypatch.setenv("HOME", str(node.home))
    monkeypatch.syspath_prepend(PACKAGE)
    monkeypatch.setattr(provision, "get_command_runners", lambda *_: [server])
    monkeypatch.setattr(instance_setup, "start_skylet_on_head_node", server.start_skylet)
    monkeypatch.setattr(logging.getLogger("sky.headlet"), "handlers", [server])
    # So that they are put back.
    for name in ("get_plugin_mounts_and_commands", "get_filtered_plugins_config_path"):
        monkeypatch.setattr(plugin_utils, name, getattr(plugin_utils, name))
    return server


def test_the_binary_is_uploaded_once_and_replaced_while_it_runs(server):
    server.load("/bin/sleep")
    server.launch()
    with subprocess.Popen([server.installed, "600"]) as running:
        server.load("/bin/echo", arguments=["--grace", 5, "two  words"])
        events = server.launch()
        running.kill()
    assert events == ["upload", "skylet"]
    assert server.launch() == ["skylet"]
    assert "skylet --install --later --grace 5 two  words\n" in server.said


def test_skypilot_goes_on_after_one_warning(server):
    foreign = server.home / "foreign"
    image = Path("/bin/true").read_bytes()
    foreign.write_bytes(image[:18] + bytes([183 if image[18] == 62 else 62]) + image[19:])
    for binary, reason in (
        ("/nowhere", "No such file"),
        (__file__, "not a Linux program"),
        (foreign, "it is built for"),
        ("/bin/cat", "unrecognized option"),
        ("/bin/false", "exit code 1"),
    ):
        server.load(binary)
        assert [event for event in server.launch() if event != "upload"] == ["warning", "skylet"]
        assert reason in server.warning
    # The last could not even give its version.
    assert [path.read_bytes() for path in server.installed.parent.iterdir()] == [Path("/bin/cat").read_bytes()]


def test_a_controller_gets_the_plugin_beside_the_operators_own(server, node):
    server.load("/bin/true", arguments="--grace 5s")
    runtime = node.home / "controller"
    venv.create(runtime, symlinks=True)
    (node.sky / "python_path").write_text(f"{runtime}/bin/python")
    mounts, commands = plugin_utils.get_plugin_mounts_and_commands()
    for target, source in mounts.items():
        node.expand(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, node.expand(target))
    node.run(["bash", "-c", commands])
    shutil.copy(plugin_utils.get_filtered_plugins_config_path(), node.sky / "plugins.yaml")

    (node.home / "wheels").mkdir()
    (node.home / "wheels/other-1-py3-none-any.whl").touch()
    sys.path.append(str(next(runtime.glob("lib/*/site-packages"))))
    plugins.load_plugins(plugins.ExtensionContext(plugins.PluginContext.EXECUTOR))
    assert plugins.get_plugins()[-1].__module__ == "headlet_plugin"
    assert plugins.get_plugins()[-1].arguments == ["--grace", "5s"]
    assert server.launch() == ["upload", "skylet"]

    server.load("/bin/true")
    (node.sky / "remote_plugins.yaml").write_text("plugins: [class: other.Plugin]")
    config = yaml.safe_load(Path(plugin_utils.get_filtered_plugins_config_path()).read_text())
    assert [entry["class"] for entry in config["plugins"]] == ["other.Plugin", "headlet_plugin.Plugin"]
    assert "other-1-py3-none-any.whl" in plugin_utils.get_plugin_mounts_and_commands()[1]
