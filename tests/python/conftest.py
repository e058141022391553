import subprocess

import pytest

from harness import BINARY


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """Each test has an agent of its own, which the package must start."""
    settings = tmp_path / "settings.toml"
    settings.write_text('cpus = 4\nmemory = "16GB"\ngpus = "0,1"\n')
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HEADLET_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("HEADLET_CONFIG", str(settings))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "state"
    subprocess.run([BINARY, "shutdown", "--cancel"], capture_output=True, check=False)
