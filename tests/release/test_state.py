"""Today's agent opens what a release left at a power cut: it says the same of it, and runs what was queued."""

import json
import subprocess
from pathlib import Path

import history
from harness import FROZEN, LAB, RELEASES, Shell, cut_power, eventually, fetch, processes, version

# What the queued jobs print.
FIRST_OUTPUTS = {
    "running": "began began",
    "queued": "setup plain hidden cleanup",
    "queued-task": "plain kept prepared copied copied",
    "queued-sweep": "1 2 3",
    "queued-pipeline": "one two",
    "queued-pooled": "tiny",
    "follower": "followed",
}
LATER_OUTPUTS = {
    "queued-grid": "rate-1 rate-2",
    "queued-rows": "small-1 large-2",
    "queued-lines": "first second",
    "queued-storage": "copied copied",
    "queued-terminal": "terminal",
    "queued-snapshot": "copied",
    "queued-hook": "hooked",
    "queued-options": "0027 500",
    "queued-call": "",
}


def thaw(name):
    subprocess.run(["tar", "-xf", FROZEN, "-C", LAB, "--strip-components=1", name], check=True)
    return json.loads((LAB / "answers.json").read_text())


def differences(path, before, after):
    """Fields may have been added."""
    if isinstance(before, dict) and isinstance(after, dict):
        for name, value in before.items():
            # Why a job waits is worked out anew, and the time of its retry passes.
            if not (name in ("reason", "retry_at") and before.get("state") == "pending"):
                yield from differences(f"{path}.{name}", value, after.get(name, "(gone)"))
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from differences(f"{path}[{index}]", *pair)
    elif before != after:
        yield f"{path} was {before!r}, and is {after!r}"


def assert_same_answers(headlet, answers):
    today = {command: (json.loads if "--json" in command else str)(headlet(command)) for command in answers}
    assert list(differences("", answers, today)) == []


def assert_outputs(headlet, outputs):
    headlet("wait " + " ".join(outputs))
    assert {job: " ".join(headlet(f"logs {job}").split()) for job in outputs} == outputs


def assert_first_features(new, before):
    assert new.json("info")["notices"] == []
    assert new.json("info")["load"]["paused"]
    assert_same_answers(new, before["jobs"])
    assert list(differences("autostop", before["autostop"], new.json("autostop")["rule"])) == []
    assert new("logs failed --attempt 2") == "try 2"
    assert int(new("submit --name done --key once -c 'echo hello'")) == new.json("status done")["id"]
    assert Path(new.json("status task")["cwd"], "model").read_text() == "plain hidden prepared copied copied\n"

    new("resume")
    assert_outputs(new, FIRST_OUTPUTS)
    assert [attempt["state"] for attempt in new.json("status running")["attempts"]] == ["lost", "succeeded"]
    assert new.await_ready("serve", "web")["endpoint"] == before["endpoint"]
    assert fetch(before["endpoint"]) == "hello\n"
    assert new(f"logs {new('rerun done')} --follow") == "hello"
    new.write({"fixed": ""})
    new("wait " + new("rerun sweep --failed"))


def test_the_first_releases_state_opens_whole(new):
    old = Shell(version(RELEASES[0]), env=history.BEFORE_THE_CUT)
    history.add_first_features(old)
    before = history.read(old)
    cut_power()

    new.start_agent()
    assert_first_features(new, before)


def test_the_frozen_state_opens_whole(new):
    before = thaw("personal")
    Shell(new.version, env=history.BUCKETS).start_agent()
    assert_first_features(new, before)

    assert new.json("status gate")["state"] == "pending"
    new("release gate")
    assert_outputs(new, LATER_OUTPUTS)
    assert (new.work / "out/2.log").read_text() == "rate-2\n"
    told = new.work / "told"
    assert eventually("the hook", lambda: told.exists() and told.read_text()) == "succeeded hush\n"
    results = "[headlet.result(headlet.job(name).id) for name in ('called', 'queued-call')]"
    assert new.run(f'python3 -c "import headlet; print({results})"') == "[3, 3]"
    assert "experiments" in new("storage")
    assert new.json("status contained")["state"] == "pending"


def test_a_shared_agents_frozen_state_opens_whole():
    before = thaw("shared")
    root = Shell(version("today"), "root", history.SHARED_HOME)
    history.start_shared_agent(root)
    alice, bob = users = [Shell(root.version, name) for name in before]
    for user in users:
        remote = {"HEADLET_URL": "http://127.0.0.1:7070", "HEADLET_TOKEN": before[user.user].pop("token")}
        assert_same_answers(user, before[user.user])
        assert Shell(root.version, "root", remote)("logs done") == user.user
        assert int(user("submit --name done --key once -- id -un")) == user.json("status done")["id"]
    bob(f"logs {alice.json('status done')['id']}", code=1)

    root("resume")
    for user in users:
        name = user.user
        assert_outputs(user, {"running": f"{name} {name}", "queued-task": f"plain {name} prepared copied copied"})
        assert Path(user.json("status queued-task")["cwd"], "model").owner() == name
        assert fetch(user.await_ready("serve", "web")["endpoint"]) == "hello\n"
    root("shutdown --cancel")
    eventually("every process to end", lambda: not processes())
