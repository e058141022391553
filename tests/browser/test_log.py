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


def test_any_number_of_live_logs_can_be_open(agent: Agent, tab: Tab):
    """A browser allows six connections to a host."""
    for job in [agent.submit("echo $HEADLET_JOB_ID; sleep 600") for _ in range(8)]:
        page = tab.context.new_page()
        page.goto(f"{agent.url}#/jobs/{job}")
        expect(page.get_by_role("log")).to_have_text(job)
        assert page.evaluate("document.hidden") is False


def test_each_attempt_opens_by_itself(agent: Agent, tab: Tab):
    job = agent.finish(r"printf '\rerror %s' $HEADLET_ATTEMPT; false", "--retries", "2", "--retry-delay", "1ms")
    page = tab.open(f"/jobs/{job}")
    expect(tab.lines()).to_have_text(["error 3"])
    page.get_by_label("Part of the log").select_option("1")
    expect(tab.lines()).to_have_text(["error 1"])
    tab.rows("Attempts").get_by_role("link", name="2").click()
    expect(tab.lines()).to_have_text(["error 2"])


def test_a_long_log_can_be_read_from_its_start_and_downloaded(agent: Agent, tab: Tab):
    job = agent.finish("seq 50000")
    page = tab.open(f"/jobs/{job}")
    for first in ["48001", "42001", "18001"]:
        expect(tab.lines().first).to_have_text(first)
        page.get_by_role("button", name="Load earlier").click()
    expect(tab.lines().first).to_have_text("1")
    expect(tab.card("Log").locator(".head")).to_contain_text("Complete")
    with page.expect_download() as download:
        page.locator("button", has_text="Download").click()
    assert download.value.path().read_text().split() == [str(line) for line in range(1, 50001)]


def test_nested_bars_show_every_epoch(agent: Agent, tab: Tab):
    bars = r"for step in {1..500}; do printf '\n\r%s%%\033[A' $step; done"
    tab.open("/jobs/" + agent.finish(f"for epoch in {{1..10}}; do {bars}; echo; echo epoch $epoch; done"))
    expect(tab.card("Log")).to_contain_text("Complete")
    expect(tab.lines().filter(has_text="epoch")).to_have_count(10)


def test_only_the_end_of_a_flood_of_frames_is_fetched(agent: Agent, tab: Tab):
    sizes = []
    tab.page.on("response", lambda response: "/log" in response.url and sizes.append(len(response.body())))
    tab.open("/jobs/" + agent.finish(r"yes 'epoch 1: 50%' | head -c 20000000 | tr '\n' '\r'; echo 'epoch 1: done'"))
    expect(tab.lines().last).to_contain_text("done")
    expect(tab.card("Log")).to_contain_text("only the end is shown")
    assert 0 < sum(sizes) <= 1 << 20


def test_a_reader_keeps_their_place_through_frames_new_lines_and_a_restart(agent: Agent, tab: Tab, write: Write):
    tab.expects_failed_requests = True
    write(b"".join(b"line %d\n" % number for number in range(3000)))
    expect(tab.lines().last).to_have_text("line 2999")
    log = tab.page.get_by_role("log")
    top = log.evaluate("log => log.scrollTop")
    for step in range(5):
        log.evaluate("log => log.scrollTop -= 3")
        write(b"\r%d%%" % step)
        expect(tab.lines().last).to_have_text(f"{step}%")
    assert log.evaluate("log => log.scrollTop") == top - 15

    line = tab.page.get_by_text("line 2990")
    place = line.bounding_box()["y"] - log.bounding_box()["y"]
    agent.stop()
    write(b"\nmore" * 100)
    agent.start()
    expect(tab.lines().last).to_have_text("more")
    assert line.bounding_box()["y"] - log.bounding_box()["y"] == place


def test_a_deleted_log_is_named_as_such(agent: Agent, tab: Tab):
    tab.expects_failed_requests = True
    job = agent.finish("echo gone")
    (agent.home / f"state/logs/0/{job}.log").unlink()
    tab.open(f"/jobs/{job}")
    expect(tab.card("Log")).to_contain_text("was deleted")
