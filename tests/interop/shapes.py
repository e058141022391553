"""Prints the installed release's lines for `shapes.txt`. Start it with `run --shapes`."""

from harness.node import Node

with Node("shapes") as node:
    print(node.cli("skypilot-hook", "shapes").stdout, end="")
