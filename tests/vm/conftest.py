import tempfile
from pathlib import Path

import pytest

from machine import Machine, make_disk


@pytest.fixture(scope="session")
def disk():
    with tempfile.TemporaryDirectory(prefix="headlet-vm-") as folder:
        make_disk(Path(folder) / "disk")
        yield Path(folder) / "disk"


@pytest.fixture(scope="module")
def machine(disk):
    with tempfile.TemporaryDirectory(prefix="headlet-vm-") as folder:
        machine = Machine(disk, Path(folder))
        yield machine
        if machine.qemu:
            machine.cut_power()
