import json
import re
import shlex

from playwright.sync_api import expect

from harness import FOREVER, Agent, Tab, until

MARKUP = "<img/src=x/onerror=alert(1)></script><b>bold"


def test_a_waiting_job_says_why_and_then_shows_its_processes(agent: Agent, tab: Tab):
    first = agent.submit(FOREVER, "--gpus", "4")
    job = agent.submit("bash -c 'sleep 601; true'; true", "--gpus", "1")
    page = tab.open(f"/jobs/{job}")
    expect(page.locator(".reason")).to_contain_text("GPU")
    agent.run("cancel", first)
    expect(page.get_by_role("heading", level=1)).to_contain_text("running")
    commands = tab.rows("Processes").locator("code")
    expect(commands.last).to_have_text("└ sleep 601")
    assert commands.last.bounding_box()["x"] > commands.first.bounding_box()["x"]


def test_attempts_are_listed(agent: Agent, tab: Tab):
    job = agent.finish("test -e tried || { touch tried; exit 7; }", "--retries", "1", "--retry-delay", "10ms")
    page = tab.open(f"/jobs/{job}")
    expect(tab.rows("Attempts")).to_contain_text([re.compile("failed.*7"), "succeeded"])
    expect(page.get_by_role("button", name="Cancel")).to_be_hidden()


def test_an_array_shows_its_progress_and_leads_to_its_elements(agent: Agent, tab: Tab):
    script = f"echo element $HEADLET_ARRAY_INDEX; case $HEADLET_ARRAY_INDEX in 1) false;; 3) {FOREVER};; esac"
    job = agent.submit(script, "--array", "0-3")
    page = tab.open(f"/jobs/{job}")
    expect(tab.card("Details")).to_contain_text("3 / 4, 1 failed")
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "3")
    expect(tab.rows("Elements")).to_contain_text(["succeeded", "failed", "succeeded", "running"])
    page.get_by_role("link", name=f"{job}.1").click()
    expect(tab.lines()).to_have_text(["element 1"])


def test_a_pipeline_lists_its_tasks(agent: Agent, tab: Tab):
    tasks = "name: both\n---\nname: first\nrun: echo oops; false\n---\nname: second\nrun: 'true'\n"
    tab.open(f"/jobs/{agent.run('submit', agent.file('pipeline.yaml', tasks))}")
    expect(tab.rows("Tasks")).to_contain_text([re.compile("failed.*first"), re.compile("skipped.*second")])
    expect(tab.card("Log")).to_contain_text("oops")


def test_ranks_are_listed(agent: Agent, tab: Tab):
    """They are put into a plain job's record, since a real gang needs Ray."""

    def with_ranks(route):
        answer = route.fetch().json()
        answer["job"]["ranks"] = [{"rank": n, "address": f"node-{n}", "gpus": ["0"], "exit_code": None} for n in [0, 1]]
        route.fulfill(json=answer)

    job = agent.finish("true")
    tab.page.route(re.compile(rf"/api/jobs/{job}(\?|$)"), with_ranks)
    tab.open(f"/jobs/{job}")
    expect(tab.rows("Ranks")).to_contain_text(["node-0", "node-1"])
    tab.page.unroute_all(behavior="wait")


def test_cancel_asks_first(agent: Agent, tab: Tab):
    job = agent.submit(FOREVER)
    page = tab.open(f"/jobs/{job}")
    cancel = page.get_by_role("button", name="Cancel", exact=True)
    cancel.press("Enter")
    expect(page.get_by_role("button", name="Keep it")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert not [url for url in tab.requests if "/cancel" in url]
    cancel.click()
    page.get_by_role("button", name="Cancel the job").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    expect(cancel).to_be_hidden()
    assert json.loads(agent.run("status", job, "--json"))["state"] == "cancelled"


def test_markup_is_shown_as_text(agent: Agent, tab: Tab):
    job = agent.submit(f"echo {shlex.quote(MARKUP)}; {FOREVER}; true", "--name", MARKUP)
    page = tab.open()
    expect(tab.rows()).to_contain_text([f"{MARKUP} echo '{MARKUP}'"])
    expect(tab.bar(job)).to_have_attribute("title", re.compile(re.escape(MARKUP)))
    expect(page.locator("img")).to_have_count(0)
    tab.open(f"/jobs/{job}")
    expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
    expect(tab.card("Details")).to_contain_text(MARKUP)
    expect(tab.lines()).to_have_text([MARKUP])
    expect(page.locator("img, b")).to_have_count(0)


def test_a_missing_job_is_reported(tab: Tab):
    tab.expects_failed_requests = True
    expect(tab.open("/jobs/99").get_by_role("alert")).to_contain_text(re.compile("The agent says: .*99"))


def test_controls_in_a_name_are_shown_as_text(agent: Agent, tab: Tab):
    job = agent.submit(FOREVER, "--name", "a\u202eb\x9bc")
    tab.open()
    expect(tab.rows()).to_contain_text([r"a\u{202e}b\u{9b}c"])
    expect(tab.bar(job)).to_have_attribute("title", re.compile(re.escape(r"a\u{202e}b")))


def test_one_failure_among_thousands_is_a_click_away_and_a_held_gpu_is_always_drawn(agent: Agent, tab: Tab):
    script = f"case $HEADLET_ARRAY_INDEX in 0) {FOREVER};; 1700) exit 3;; esac"
    job = agent.submit(script, "--array", "0-2299", "--gpus", "1")
    until(lambda: json.loads(agent.run("status", job, "--json"))["members"]["succeeded"] == 2298)
    page = tab.open("/")
    expect(tab.bar(f"{job}.0").first).to_be_visible()
    expect(tab.rows().locator("td:nth-child(5)")).to_have_text("0")

    tab.open(f"/jobs/{job}")
    page.get_by_role("link", name="Show what failed").click()
    expect(tab.rows("Elements")).to_have_text([re.compile(f"{job}.1700.*exited with code 3")])


def test_the_cancel_dialog_says_what_it_ends(agent: Agent, tab: Tab):
    job = agent.submit(FOREVER, "--name", "sweep", "--each", "lr=1,2,3", "--max-running", "1")
    page = tab.open(f"/jobs/{job}")
    expect(tab.rows("Elements")).to_contain_text(["lr=1", "lr=2", "lr=3"])
    page.get_by_role("button", name="Cancel", exact=True).click()
    expect(page.get_by_role("dialog")).to_contain_text(
        re.compile("sweep sleep 600.*1 running element, and 2 that wait")
    )
