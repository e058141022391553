"""The last release's docs and examples, as git has them."""

import shutil

from harness import RELEASES, Shell, version

RELEASE = version(RELEASES[-1])
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (RELEASE.source / "docs").glob("*.md"))]


def text(page: str) -> str:
    return (RELEASE.source / page).read_text()


def blocks(page: str, kind: str) -> list[str]:
    return [block.removeprefix(f"{kind}\n") for block in text(page).split("```") if block.startswith(f"{kind}\n")]


def pages_with(kind: str) -> list[str]:
    return [page for page in PAGES if blocks(page, kind)]


def furnish(shell: Shell) -> None:
    """Gives the reader the examples, and the files and programs that the docs take to be their own."""
    shutil.copytree(RELEASE.source / "examples", shell.work / "examples")
    # One seed fails, so that there is something to retry.
    stand_in = '#!/bin/sh\n[ "$HEADLET_ARRAY_INDEX" != 3 ]\n'
    shell.write(
        {
            "../bin/python": stand_in,
            "../bin/torchrun": stand_in,
            "llm.yaml": text("examples/service.yaml"),
            "pool.yaml": text("examples/pool.yaml"),
            "task.yaml": "secrets: {HF_TOKEN: null}\nrun: python train.py\n",
        }
    )
    for program in (shell.work / "../bin").iterdir():
        program.chmod(0o755)
