"""Plays each scenario against the Python skylet and against headlet, and compares what the client saw."""

import pytest

from harness.node import Node
from skylet.compared import autostop, differences, jobs, logs, ray_jobs
from skylet.compared.transcript import Transcript

SCENARIOS = jobs.SCENARIOS + logs.SCENARIOS + autostop.SCENARIOS + ray_jobs.SCENARIOS


def play(scenario, server):
    see = Transcript(differences.intended(scenario.__name__, server))
    with Node(f"{scenario.__name__}-{server}") as node:
        # Drivers must not inherit this.
        node.env["PYTHONPATH"] = str(node.home / "elsewhere")
        getattr(node, f"start_{server}")()
        scenario(node, see)
    return see.cases


def mismatches(expected, seen):
    return [
        f"{case}\n    expected {expected.get(case)!r}\n    saw      {seen.get(case)!r}"
        for case in expected | seen
        if case not in seen or case not in expected or expected[case] != seen[case]
    ]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_headlet_answers_as_skylet_does(scenario, request):
    if scenario in ray_jobs.SCENARIOS:
        request.getfixturevalue("ray_head")
    skylet = play(scenario, "skylet")
    wrong = mismatches(skylet | differences.intended(scenario.__name__, "skylet"), skylet)
    assert not wrong, "skylet is not as the table of differences says:\n" + "\n".join(wrong)

    wrong = mismatches(skylet | differences.intended(scenario.__name__, "headlet"), play(scenario, "headlet"))
    assert not wrong, "headlet differs:\n" + "\n".join(wrong)


def test_every_difference_belongs_to_a_scenario_that_is_played():
    named = {scenario for cases in differences.DIFFERENCES.values() for scenario, _ in cases}
    assert named <= {scenario.__name__ for scenario in SCENARIOS}
