"""Commands, flags and settings are spelled as they were. The release itself says which it has."""

import re
from collections.abc import Iterator

from harness import Cli

# What no help lists.
HIDDEN = [
    "agent --background",
    "skylet -m module",
    "skypilot-job",
    "fit --k8s",
    *(f"{command} --num-nodes 2" for command in ["run", "submit", "fit"]),
    "serve up --port 8000",
    "pool up",
    "pool apply --pool name",
    "pool apply -p name",
    *(
        f"{command} {flag}"
        for command in ["serve up", "serve update", "pool apply"]
        for flag in ["--workers 2", "--detach", "--nodes 1", "--num-nodes 1"]
    ),
    *(
        f"{kind} {command} {flag} 1"
        for kind in ["serve", "pool"]
        for command in ["logs", "down"]
        for flag in ["--replica-id", "--worker"]
    ),
]
OPTION = re.compile(r"^ {2,6}(?:(-\w), )?(--?[\w-]+)(?: (\[?<[^>]+>))?", re.MULTILINE)
# Between them, they suit every setting.
VALUES = ["none", "8080", "true", "10s", "local", "auto"]


def spellings(headlet: Cli, command: str = "") -> Iterator[str]:
    """Each command, and each flag with whether it takes a value. An optional one is either way."""
    text = headlet(f"{command} -h")
    yield command
    for short, long, value in OPTION.findall(text):
        for flag in filter(None, [short, long]):
            if not value.startswith("<"):
                yield f"{command} {flag}"
            if value:
                yield f"{command} {flag} VALUE"
    listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\S+)", listed, re.MULTILINE):
        if name != "help":
            yield from spellings(headlet, f"{command} {name}".strip())


def accepts(headlet: Cli, words: str) -> bool:
    # `--help` is acted on once the words before it have been accepted.
    return headlet.attempt(f"{words} --help").returncode == 0


def test_every_command_and_flag_is_kept(sandbox, release, today):
    released = set(spellings(sandbox.cli(release)))
    assert {"serve logs -f", "run -c VALUE", "fit --ray", "fit --ray VALUE"} <= released
    assert sorted(released - set(spellings(sandbox.cli(today)))) == []


def test_every_alias_and_hidden_flag_is_kept(sandbox, release, today):
    assert [words for words in HIDDEN if not accepts(sandbox.cli(release), words)] == []
    assert [words for words in HIDDEN if not accepts(sandbox.cli(today), words)] == []
    assert not accepts(sandbox.cli(today), "run --no-such-flag")


def test_every_choice_of_a_flag_is_kept(sandbox, release, today):
    old, new = sandbox.cli(release), sandbox.cli(today)
    released = [
        f"{command} {flag} {choice}"
        for command in spellings(old)
        if " -" not in command
        for _, flag, value in OPTION.findall(old(f"{command} -h"))
        if "|" in value
        for choice in value.strip("<>").split("|")
    ]
    assert "run --kill-mode group" in released
    assert [words for words in released if not accepts(new, words)] == []
    assert not accepts(new, "run --kill-mode no-such-mode")


def test_every_setting_is_kept_in_the_file_and_as_a_variable(sandbox, release, today):
    old, new = sandbox.cli(release), sandbox.cli(today)
    file = sandbox.root / "config.toml"
    sandbox.env["HEADLET_CONFIG"] = str(file)

    def complaint(headlet, settings):
        file.write_text(settings)
        # It reads the settings, and starts no agent.
        done = headlet.attempt("fit --cpus 0")
        return done.stderr if done.returncode else ""

    try:
        keys = complaint(old, "zzzzzzzzzzzz = 1").partition("the settings are ")[2].strip().split(", ")
        assert "keep_finished" in keys
        for key in keys:
            line = next(line for value in VALUES if not complaint(old, line := f"{key} = '{value}'"))
            assert complaint(new, line) == ""
            # A variable that is no longer read would be accepted too, so its proof is a refusal.
            variable = f"HEADLET_{key.upper()}"
            sandbox.env[variable] = "=,="
            if complaint(old, ""):
                assert variable in complaint(new, "")
            del sandbox.env[variable]
    finally:
        file.write_text("")
