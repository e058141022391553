import os
from collections.abc import Callable, Iterator

import pytest
from playwright.sync_api import expect

from harness import Agent, Tab

Write = Callable[[bytes], object]

# What is written, and the lines that it leaves.
SCREENS = {
    "12345\rab": ["ab345"],
    "12345\rab\x1b[K": ["ab"],
    "12345\x1b[2K\rab": ["ab"],
    "12345\x1b[3G\x1b[1K": ["   45"],
    "a\r\n\r\nb\r\n": ["a", "", "b"],
    "a 1\nb 1\n\x1b[2Aa 2\n\x1b[2Kb 2\n": ["a 2", "b 2"],
    "a\nb\nc\n\x1b[2F\x1b[Jd": ["a", "d"],
    "a\x1b[999999999Ab\x1b[999999999B\rc": ["ab", "c"],
    "ab\bc\td\x00\x07": ["ac      d"],
    "é█🙂\x1b[Dx": ["é█x"],
    "\x1b]0;title\x07\x1b]8;;file:///x\x1b\\link\x1b]8;;\x1b\\": ["link"],
    "\x1b[?25l\x1b(B\x1b=\x1b[2J\x1b[>4;2m\x1bPdata\x1b\\plain": ["plain"],
    "\x1b]never ended\nnext": ["", "next"],
    "x" * 1001: ["x" * 1000, "x"],
}


@pytest.fixture
def write(agent: Agent, tab: Tab) -> Iterator[Write]:
    """Opens the page of a job that prints what it is given."""
    os.mkfifo(agent.home / "pipe")
    with open(agent.home / "pipe", "r+b", buffering=0) as pipe:
        tab.open(f"/jobs/{agent.submit('cat pipe')}")
        yield pipe.write


def test_colours_and_progress_bars_as_they_come(tab: Tab, write: Write):
    write(b"\x1b[1;31mred\x1b[0m \x1b[38;5;208mindexed \x1b[38;2;1;2;3;48:2::4:5:6mtrue\x1b[m plain\n 10% \xe2\x96")
    expect(tab.lines()).to_have_text(["red indexed true plain", "10%"])
    red, indexed, true = tab.lines().first.locator("span").all()
    expect(red).to_have_css("color", "rgb(240, 119, 124)")
    expect(red).to_have_css("font-weight", "700")
    expect(indexed).to_have_css("color", "rgb(255, 135, 0)")
    expect(true).to_have_css("color", "rgb(1, 2, 3)")
    expect(true).to_have_css("background-color", "rgb(4, 5, 6)")
    write(b"\x88\x1b[3")
    expect(tab.lines().last).to_have_text("10% █")
    write("2m\r100% ██".encode())
    expect(tab.lines()).to_have_text(["red indexed true plain", "100% ██"])
    expect(tab.lines().last.locator("span")).to_have_css("color", "rgb(111, 203, 143)")


def test_the_terminal_does_not_mind_where_bytes_are_cut(tab: Tab):
    page = tab.open()
    screen = """([text, step]) => {
        const [terminal, screen, bytes] = [new Terminal(), el("div"), new TextEncoder().encode(text)];
        for (let at = 0; at < bytes.length; at += step) {
            terminal.write(bytes.subarray(at, at + step));
            terminal.draw(screen);
        }
        return [...screen.children].map(line => line.textContent);
    }"""
    for step in [1, 10_000]:
        assert {text: page.evaluate(screen, [text, step]) for text in SCREENS} == SCREENS


def test_a_flood_is_bounded_and_followed_until_the_reader_scrolls(tab: Tab, write: Write):
    write(b"first\n")
    expect(tab.lines()).to_have_text(["first"])
    write(b"".join(b"line %d\n" % number for number in range(20_000)))
    expect(tab.lines().last).to_have_text("line 19999")
    expect(tab.lines().last).to_be_in_viewport()
    expect(tab.card("Log")).to_contain_text("only the end is shown")
    assert tab.lines().count() <= 2000

    tab.page.get_by_role("log").evaluate("log => log.scrollTop = 500")
    jump = tab.page.get_by_role("button", name="Jump to the end")
    expect(jump).to_be_visible()
    write(b"more\n")
    expect(tab.lines().last).to_have_text("more")
    expect(tab.lines().last).not_to_be_in_viewport()
    jump.click()
    expect(tab.lines().last).to_be_in_viewport()

    write((b"\x1b[31mx\x1b[32my" * 100 + b"\n") * 150 + b"last\n")
    expect(tab.lines().last).to_have_text("last")
    assert tab.elements() < 12_000


def test_it_says_when_the_agent_is_away_and_goes_on_when_it_is_back(agent: Agent, tab: Tab, write: Write):
    tab.expects_failed_requests = True
    write(b"before\n")
    expect(tab.lines()).to_have_text(["before"])
    agent.stop()
    expect(tab.page.get_by_role("alert")).to_contain_text("cannot be reached")
    write(b"after\n")
    agent.start()
    expect(tab.page.get_by_role("alert")).to_be_hidden()
    expect(tab.lines()).to_have_text(["before", "after"])


def test_leaving_a_job_closes_its_log(agent: Agent, tab: Tab):
    """A browser allows six connections to a host, so a seventh log would never load."""
    for job in [agent.submit("echo $HEADLET_JOB_ID; sleep 600") for _ in range(8)]:
        tab.open(f"/jobs/{job}")
        expect(tab.lines()).to_have_text([job])
