"""The last release's Rust programs compile against today's library, and run."""

import json
import re
import subprocess

import pytest

import manual
from harness import BUILT, ROOT

# Each later block of the manual is a part of a program. This is the rest.
AROUND_A_BLOCK = """
#![allow(unused)]
use headlet::*;
use std::time::Duration;
async fn part(agent: Agent) -> headlet::Result<()> {{ {} Ok(()) }}
"""


def build(program, source, folder, *options):
    """With the libraries that cargo has built. As a dependency of another crate, the whole would be compiled again."""
    libraries, crates = [f"-Ldependency={ROOT}/target/debug/deps"], {}
    for report in map(json.loads, (BUILT / "today.json").read_text().splitlines()):
        if report["reason"] == "build-script-executed":
            libraries += [f"-L{path}" for path in report["linked_paths"]]
        elif report["reason"] == "compiler-artifact" and report["target"]["kind"] == ["lib"]:
            crates[report["target"]["name"]] = report["filenames"][0]
    libraries += [f"--extern={name}={crates[name]}" for name in ("headlet", "tempfile")]
    (folder / "program.rs").write_text(source)
    subprocess.run([program, "--edition=2024", "program.rs", *libraries, *options], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("example", "printed"),
    [("embed", "step 3\njob 1 succeeded"), ("escape", "ignores TERM, is gone"), ("host", "has 2 keywords")],
)
def test_an_example(new, example, printed):
    build("rustc", manual.text(f"examples/{example}.rs"), new.work)
    assert printed in new.run("./program")


def test_the_manuals_programs(new):
    whole, *parts = manual.blocks("docs/embedding.md", "rust")
    build("rustc", whole.replace("/tmp/my-agent", str(new.work / "my-agent")), new.work)
    new.run("./program")
    for part in parts:
        build("rustc", AROUND_A_BLOCK.format(part), new.work, "--crate-type=lib", "--emit=metadata")


def test_every_item_that_the_docs_name_is_there(tmp_path):
    table = manual.text("docs/embedding.md").partition("| For | Methods |")[2].partition("\n\n")[0]
    methods = re.findall(r"`(\w+)`", table)
    assert "rerun" in methods
    items = [f"Agent::{name}" for name in methods]
    items += [f"Client::{name}" for name in methods if name not in ("shutdown", "stopped")]
    items += re.findall(r"`([A-Z]\w+::\w+)", "".join(map(manual.text, manual.PAGES)))
    # Unlike a call, a link needs no arguments.
    links = "".join(f"//! [headlet::{item}]\n" for item in items)
    build("rustdoc", f"{links}extern crate headlet;", tmp_path, "--crate-type=lib", "-Dwarnings")
