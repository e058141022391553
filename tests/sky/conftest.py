"""Fixtures shared by every suite."""

import pytest

from harness.cloud import Cloud
from harness.operator import Operator


@pytest.fixture(scope="session")
def cloud():
    with Cloud() as cloud:
        yield cloud


@pytest.fixture(scope="session")
def operator(cloud):
    """One whose API server puts headlet on every head."""
    with Operator(cloud, "operator").with_plugin() as operator:
        yield operator
