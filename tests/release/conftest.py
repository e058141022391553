import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import ROOT, Sandbox, Version

RELEASES = [Path(folder) for folder in os.environ["HEADLET_RELEASES"].split(":")]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name[:7])
def release(request: pytest.FixtureRequest) -> Version:
    return Version(source=request.param / request.param.name, built=request.param)


@pytest.fixture
def today() -> Version:
    return Version(source=ROOT, built=Path(os.environ["HEADLET_TODAY"]))


@pytest.fixture
def sandbox(today: Version) -> Iterator[Sandbox]:
    with Sandbox(today) as sandbox:
        yield sandbox
