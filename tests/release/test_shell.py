"""The commands, task files and settings in the last release's docs work with today's binary."""

import re
from dataclasses import replace

import pytest

import manual
from breaks import BREAKS, upgrade
from harness import ROOT, Shell

# `--help` is acted on once the words before it have been accepted.
ONLY_PARSE = """
headlet() { local words=(); for word; do [ "$word" = -- ] && break; words+=("$word"); done
  command headlet "${words[@]}" --help; }
"""


@pytest.mark.parametrize("page", manual.pages_with("sh"))
def test_a_pages_commands_run(new, page):
    manual.furnish(new)
    new.run(upgrade("".join(manual.blocks(page, "sh"))))


@pytest.mark.parametrize("page", manual.pages_with("console"))
def test_commands_that_need_a_cluster_or_never_end_are_accepted(new, page):
    for line in upgrade("".join(manual.blocks(page, "console"))).replace("\\\n", "").splitlines():
        if line.startswith("headlet "):
            assert "Usage:" in new.run(f"{ONLY_PARSE}{line}\nwait")


def documented_flags(headlet, command=""):
    """Each command, and each of its flags that the docs name."""
    text = headlet(f"{command} -h")
    named = set(re.findall(r"--[\w-]+", "".join(map(manual.text, manual.PAGES))))
    found = {command, *(f"{command} {flag}" for flag in re.findall(r"--[\w-]+", text) if flag in named)}
    for name in re.findall(r"^  (?!help)(\S+)", text.partition("Commands:\n")[2].partition("\n\n")[0], re.MULTILINE):
        found |= documented_flags(headlet, f"{command} {name}".strip())
    return found


def test_every_documented_flag_is_known(new):
    released = documented_flags(Shell(manual.RELEASE))
    assert "serve logs --replica" in released
    assert sorted(released - documented_flags(new)) == []


def test_every_documented_setting_is_known(new):
    keys = manual.text("docs/settings.md").partition("## Keys")[2].partition("###")[0]
    documented = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", keys, re.MULTILINE))))
    assert "keep_finished" in documented
    new.write({"unknown.toml": "zzzzzzzzzzzz = 1"})
    # The refusal lists the keys.
    known = re.findall(r"\w+", new.attempt("HEADLET_CONFIG=unknown.toml headlet fit --cpus 0").stderr)
    assert sorted(documented - set(known)) == []

    for page in manual.PAGES:
        for block in manual.blocks(page, "toml"):
            if "[dependencies]" not in block:
                new.write({"settings.toml": block})
                new.run("HEADLET_CONFIG=settings.toml headlet fit --cpus 0")


def test_task_files_are_understood(new):
    files = [block for page in manual.PAGES for block in manual.blocks(page, "yaml") if "plugins:" not in block]
    for file in [*files, manual.text("examples/gang.yaml")]:
        # One block shows only a service's policy.
        new.write({"task.yaml": file + "run: serve\n" * ("replica_policy" in file)})
        new("check task.yaml")


@pytest.mark.parametrize(
    ("example", "printed"),
    [("pipeline", "epoch 5 of 5"), ("pool", "job 6 has tiny on worker"), ("service", "goodbye from replica")],
)
def test_the_commands_at_the_top_of_an_example_run(new, example, printed):
    manual.furnish(new)
    commands = re.findall(r"^#   (.*)", manual.text(f"examples/{example}.yaml"), re.MULTILINE)
    assert printed in new.run("\n".join(commands))


def test_the_example_sweep_finds_the_best_trial(new):
    manual.furnish(new)
    assert "best: trial 42, loss 0" in new.run("bash examples/sweep.sh")


@pytest.mark.parametrize("name", BREAKS)
def test_a_break_has_a_step_that_mends_it(new, name):
    each = BREAKS[name]
    new = replace(new, user="root") if each.as_root else new
    assert each.step in " ".join((ROOT / "CHANGELOG.md").read_text().split())

    def code(shell, script):
        manual.furnish(shell)
        done = shell.attempt(script)
        shell.run("headlet queue; headlet shutdown --cancel; rm -rf ~/.local examples /run/headlet")
        return done.returncode

    assert code(Shell(manual.RELEASE, "root" if each.as_root else "bob"), each.released) == 0
    assert code(new, each.released) != 0, "it still works, so take it off the list"
    assert code(new, each.upgraded) == 0
