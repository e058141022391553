import pytest

from harness import RELEASES, Shell, empty_lab, eventually, processes, version


@pytest.fixture(autouse=True)
def _lab():
    with empty_lab():
        yield


@pytest.fixture
def new():
    """Today's version. Its shutdown must leave no process."""
    version("today").install_package()
    shell = Shell(version("today"))
    yield shell
    shell("queue")
    shell("shutdown --cancel")
    eventually("every process to end", lambda: not processes())


@pytest.fixture(params=RELEASES)
def old(request):
    return Shell(version(request.param))
