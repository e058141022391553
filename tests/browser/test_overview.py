import re
from itertools import combinations

from playwright.sync_api import expect

from harness import FOREVER, Agent, Tab, until

SERVICE = """
service: {replicas: 2, readiness_probe: /}
run: python3 -m http.server --bind 127.0.0.1 $HEADLET_PORT
"""


def test_it_follows_the_queue(agent: Agent, tab: Tab):
    page = tab.open()
    expect(tab.card("Jobs")).to_contain_text("No jobs yet")
    job = agent.submit(FOREVER, "--name", "train", "--cpus", "3", "--gpus", "1")
    expect(tab.rows()).to_contain_text([re.compile(r"running.*train sleep 600.*\d[sm] ago")])
    expect(tab.card("CPUs")).to_contain_text("5 free of 8")
    expect(tab.card("GPUs")).to_contain_text("3 free of 4")
    agent.run("pause")
    expect(page.get_by_text("The queue is paused")).to_be_visible()
    agent.run("cancel", job)
    expect(tab.rows()).to_contain_text(["cancelled"])


def test_filters_live_in_the_address(agent: Agent, tab: Tab):
    good, bad = agent.finish("true", "--name", "Alpha"), agent.finish("exit 3")
    running = agent.submit(FOREVER)
    page = tab.open()
    expect(tab.ids()).to_have_text([running, bad, good])
    page.get_by_label("State").select_option("failed")
    expect(tab.ids()).to_have_text([bad])
    page.get_by_label("Search").fill("alp")
    expect(tab.card("Jobs")).to_contain_text("No jobs match")
    page.get_by_label("State").select_option("")
    expect(tab.ids()).to_have_text([good])
    page.reload()
    tab.rows().get_by_role("link").press("Enter")
    page.get_by_role("link", name="All jobs").click()
    expect(page.get_by_label("Search")).to_have_value("alp")
    expect(tab.ids()).to_have_text([good])


def test_focus_and_selection_survive_updates(agent: Agent, tab: Tab):
    first = agent.submit(FOREVER)
    page = tab.open()
    link = tab.rows().get_by_role("link", name=first)
    link.focus()
    tab.rows().locator("code").evaluate("code => getSelection().selectAllChildren(code)")
    second = agent.submit("true")
    expect(tab.ids()).to_have_text([second, first])
    expect(link).to_be_focused()
    assert page.evaluate("String(getSelection())") == FOREVER


def test_the_timeline_packs_jobs_into_slots(agent: Agent, tab: Tab):
    one = agent.submit(FOREVER, "--cpus", "1")
    four = agent.submit(FOREVER, "--cpus", "4", "--gpus", "2")
    halves = [agent.submit(FOREVER, "--cpus", "0.5", "--gpus", "0.5") for _ in range(2)]
    page = tab.open()
    page.get_by_label("Window").select_option("60")
    expect(tab.card("Timeline")).to_contain_text("15s")
    for job, count in [(one, 1), (four, 3), (halves[0], 2), (halves[1], 2)]:
        expect(tab.bar(job)).to_have_count(count)
    heights = [tab.bar(job).first.bounding_box()["height"] for job in [one, four, halves[0]]]
    assert [round(height / heights[0], 1) for height in heights] == [1, 4, 0.5]
    boxes = [bar.bounding_box() for bar in tab.card("Timeline").get_by_role("link").all()]
    for upper, lower in combinations(sorted(boxes, key=lambda box: box["y"]), 2):
        assert upper["y"] + upper["height"] <= lower["y"] + 0.5
    tab.bar(four).last.click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(f"Job {four}")


def test_services_and_pools_show_their_replicas(agent: Agent, tab: Tab):
    endpoint = agent.run("serve", "up", agent.file("service.yaml", SERVICE), "--name", "web")
    agent.run("pool", "apply", agent.file("pool.yaml", "name: warm\npool: {workers: 1}\nsetup: 'true'"))
    tenant = agent.submit(FOREVER, "--pool", "warm")
    tab.open()
    expect(tab.card("Service web")).to_contain_text(f"2 of 2 ready{endpoint}")
    expect(tab.rows("Service web")).to_contain_text(["ready", "ready"])
    expect(tab.rows("Pool warm")).to_contain_text([f"running job {tenant}"])
    tab.rows("Service web").first.get_by_role("link").click()
    expect(tab.card("Log")).to_contain_text("GET /")


def test_autostop_counts_down(agent: Agent, tab: Tab):
    agent.run("autostop", "--idle", "1h", "--wait-for", "jobs", "--stop-command", "true")
    timer = tab.open().get_by_role("timer")
    expect(timer).to_have_text(re.compile(r"\d+m \d+s"))
    expect(timer).not_to_have_text(timer.inner_text())
    agent.submit(FOREVER)
    expect(tab.card("Autostop")).to_contain_text("Awake for 1 unfinished job")


def test_a_hidden_page_asks_for_nothing(agent: Agent, tab: Tab):
    page = tab.page
    page.clock.install()
    tab.open()
    expect(tab.card("Timeline")).to_contain_text("Nothing ran")
    set_hidden = """value => {
        Object.defineProperty(document, "hidden", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
        const original = fetch;
        window.fetches = 0;
        window.fetch = (...all) => (window.fetches++, original(...all));
    }"""
    page.evaluate(set_hidden, True)
    job = agent.submit("true")
    page.clock.run_for(10_000)
    assert page.evaluate("fetches") == 0
    page.evaluate(set_hidden, False)
    expect(tab.ids()).to_have_text([job])


def test_both_schemes_and_a_narrow_window(agent: Agent, tab: Tab):
    job = agent.finish(f"echo {'long' * 100}", "--name", "name" * 15)
    page = tab.open()

    def brightness(selector: str, name: str) -> int:
        color = page.locator(selector).first.evaluate("(node, name) => getComputedStyle(node)[name]", name)
        return sum(map(int, re.findall(r"\d+", color)[:3])) // 3

    assert brightness(".card", "backgroundColor") > 200 > 60 > brightness(".card", "color")
    page.emulate_media(color_scheme="dark")
    assert brightness(".card", "backgroundColor") < 60 < 200 < brightness(".card", "color")

    page.set_viewport_size({"width": 400, "height": 800})
    overflowing = "all => all.filter(node => node.scrollWidth > node.clientWidth).length"
    for route, content in [("/", tab.rows()), (f"/jobs/{job}", tab.lines())]:
        tab.open(route)
        expect(content).to_have_count(1)
        assert page.locator("html, .card").evaluate_all(overflowing) == 0


def test_the_page_stays_small_with_many_jobs(agent: Agent, tab: Tab):
    agent.run("wait", agent.submit("true", "--array", "1-100"))
    agent.run("pause")
    jobs = [agent.submit("true") for _ in range(250)]
    array = agent.submit("true", "--array", "0-99999")
    page = tab.open("/?window=3600")
    expect(tab.rows().first).to_contain_text("0 / 100,000")
    expect(tab.rows()).to_have_count(100)
    until(lambda: tab.card("Timeline").get_by_role("link").count() > 0)
    assert tab.card("Timeline").get_by_role("link").count() < 50
    assert tab.elements() < 2500

    page.get_by_role("link", name="Older").click()
    expect(tab.ids().first).to_have_text(jobs[-100])
    page.get_by_role("link", name="Newer").click()
    tab.rows().get_by_role("link", name=array, exact=True).click()
    expect(tab.rows("Elements")).to_have_count(100)
    page.get_by_role("link", name="Next").click()
    expect(tab.ids("Elements").first).to_have_text(f"{array}.100")
    assert tab.elements() < 2500


def test_an_id_is_found_first_and_back_returns_to_the_same_place(agent: Agent, tab: Tab):
    agent.finish("exit 3", "--array", "0-3")
    agent.run("pause")
    for _ in range(60):
        agent.submit("echo 26")
    page = tab.open()
    expect(tab.rows().last).to_contain_text("4 of 4 elements did not succeed")
    tab.rows().get_by_role("link", name="5", exact=True).scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    tab.rows().get_by_role("link", name="5", exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Job 5")
    page.go_back()
    until(lambda: page.evaluate("scrollY") == place > 500)

    for text in ["1.3", "26"]:
        page.get_by_label("Search").fill(text)
        expect(tab.ids().first).to_have_text(text)


def test_a_phone_shows_names_and_reasons_whole(agent: Agent, tab: Tab):
    agent.finish("exit 3", "--name", "resnet-50-baseline-with-warmup")
    tab.page.set_viewport_size({"width": 360, "height": 700})
    tab.open()
    for text in ["resnet-50-baseline-with-warmup", "exited with code 3"]:
        cell = tab.rows().locator(".clip", has_text=text)
        assert cell.evaluate("it => it.scrollWidth <= it.clientWidth && it.scrollHeight <= it.clientHeight")
