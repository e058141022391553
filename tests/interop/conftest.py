"""Fixtures shared by every suite."""

import pytest

from harness.node import Node
from harness.ray_head import RayHead


@pytest.fixture
def node(request):
    """A provisioned head node on which no skylet runs yet."""
    with Node(request.node.name) as node:
        yield node


@pytest.fixture
def headlet(node):
    """A head node on which headlet stands in."""
    node.start_headlet()
    return node


@pytest.fixture(scope="session")
def ray_head():
    with RayHead() as head:
        yield head
