"""What the last release's docs show, and today's version no longer does. Empty the list after a release."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Break:
    # Words of its upgrade step in CHANGELOG.md.
    step: str
    # Bash that succeeds with the release and fails today, and the same after that step.
    released: str
    upgraded: str


BREAKS: dict[str, Break] = {}


def upgrade(program: str) -> str:
    for each in BREAKS.values():
        program = program.replace(each.released, each.upgraded)
    return program
