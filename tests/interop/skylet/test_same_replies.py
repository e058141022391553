"""Plays each scenario against the Python skylet and against headlet, and compares what the client saw."""

import pytest

from harness.node import Node
from skylet.compared import autostop, differences, jobs, logs, ray_jobs
from skylet.compared.transcript import Transcript

SCENARIOS = jobs.SCENARIOS + logs.SCENARIOS + autostop.SCENARIOS + ray_jobs.SCENARIOS


def play(scenario, server):
    see = Transcript(server, differences.intended(scenario.__name__, server))
    with Node(f"{scenario.__name__}-{server}") as node:
        # Drivers must not inherit this.
        node.env["PYTHONPATH"] = str(node.home / "elsewhere")
        getattr(node, f"start_{server}")()
        scenario(node, see)
    return see.cases


def assert_same(expected, seen, complaint):
    # Case by case, because pytest's own comparison would cut the long replies short.
    wrong = [
        f"{case}\n    expected {expected.get(case)!r}\n    saw      {seen.get(case)!r}"
        for case in expected | seen
        if case not in seen or case not in expected or expected[case] != seen[case]
    ]
    if wrong:
        pytest.fail("\n".join([complaint, *wrong]), pytrace=False)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_headlet_answers_as_skylet_does(scenario, request):
    if scenario in ray_jobs.SCENARIOS:
        request.getfixturevalue("ray_head")
    skylet = play(scenario, "skylet")
    assert_same(skylet | differences.intended(scenario.__name__, "skylet"), skylet, "The table is wrong about skylet:")
    headlet = play(scenario, "headlet")
    assert_same(skylet | differences.intended(scenario.__name__, "headlet"), headlet, "headlet differs:")


def test_every_difference_belongs_to_a_scenario_that_is_played():
    named = {scenario for cases in differences.DIFFERENCES.values() for scenario, _ in cases}
    assert named <= {scenario.__name__ for scenario in SCENARIOS}
