"""An agent to test against, and a browser tab that notes whatever the page should never do."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import Browser, Locator, Page, Route

PATIENCE = 60
ASSETS = Path(__file__).parents[2] / "src/services/dashboard/assets"
SCRIPTS = ["dom.js", "terminal.js", "log.js", "timeline.js", "views.js"]
FOREVER = "sleep 600"


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


class Agent:
    """One with 8 CPUs and 4 GPUs, all of them only declared."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "HEADLET_HOME": str(home / "state")}
        self.address = "127.0.0.1:0"

    def start(self) -> None:
        command = [os.environ["HEADLET"], "agent", "--http", self.address]
        command += ["--cpus", "8", "--memory", "64GB", "--gpus", "0,1,2,3"]
        self.process = subprocess.Popen(command, env=self.env, cwd=self.home, stdin=subprocess.DEVNULL)
        until(self.is_serving)
        self.address = urlsplit(self.url).netloc

    def is_serving(self) -> bool:
        assert self.process.poll() is None, "the agent has exited"
        # It prints nothing until the agent listens, and starts none itself.
        info = self.run("info", "--json", check=False)
        self.url = json.loads(info)["dashboard_url"] if info else None
        return self.url is not None

    def stop(self) -> None:
        """Jobs go on."""
        self.process.terminate()
        self.process.wait(PATIENCE)

    def close(self) -> None:
        if self.process.poll() is not None:
            self.start()
        try:
            for kind, flags in [("serve", []), ("pool", ["--cancel"])]:
                for service in json.loads(self.run(kind, "status", "--json")):
                    self.run(kind, "down", service["name"], *flags)
            self.run("cancel", "--all")
        finally:
            self.stop()

    def run(self, *arguments: str, check: bool = True) -> str:
        command = [os.environ["HEADLET"], *arguments]
        done = subprocess.run(command, env=self.env, cwd=self.home, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def submit(self, script: str, *flags: str) -> str:
        return self.run("submit", *flags, "-c", script)

    def finish(self, script: str, *flags: str) -> str:
        job = self.submit(script, *flags)
        self.run("wait", job, check=False)
        return job

    def file(self, name: str, text: str) -> str:
        (self.home / name).write_text(text)
        return name


class Tab:
    def __init__(self, browser: Browser, agent: Agent) -> None:
        self.agent = agent
        self.context = browser.new_context(viewport={"width": 1280, "height": 900})
        self.page: Page = self.context.new_page()
        self.page.set_default_timeout(PATIENCE * 1000)
        self.requests: list[str] = []
        self.errors: list[str] = []
        self.expects_failed_requests = False
        self.context.on("request", lambda request: self.requests.append(request.url))
        # Chromium reports breaches of the content security policy on the console.
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        if os.environ.get("HEADLET_BROWSER_SOURCES"):
            self.page.route(lambda url: urlsplit(url).path == "/", serve_sources)

    def open(self, route: str = "/") -> Page:
        self.page.goto(f"{self.agent.url}#{route}")
        return self.page

    def card(self, title: str) -> Locator:
        return self.page.get_by_role("region", name=title, exact=True)

    def rows(self, title: str = "Jobs") -> Locator:
        return self.card(title).locator("tbody tr")

    def ids(self, title: str = "Jobs") -> Locator:
        return self.rows(title).locator("td:first-child")

    def bar(self, job: str) -> Locator:
        return self.card("Timeline").locator(f'a[href="#/jobs/{job}"]')

    def lines(self) -> Locator:
        return self.page.get_by_role("log").locator("div")

    def elements(self) -> int:
        return self.page.locator("*").count()

    def check(self) -> None:
        assert {urlsplit(url).netloc for url in self.requests} <= {self.agent.address}
        assert not [url for url in self.requests if "/api/" in url and "token" in url]
        excused = "Failed to load resource" if self.expects_failed_requests else ()
        assert [error for error in self.errors if not error.startswith(excused)] == []


def serve_sources(route: Route) -> None:
    """Puts the page together as the agent does, under the agent's own headers."""
    response = route.fetch()
    nonce = re.search(r"'nonce-([^']+)'", response.headers["content-security-policy"])[1]
    page = (ASSETS / "page.html").read_text().replace("{{nonce}}", nonce)
    page = page.replace("/*style*/", (ASSETS / "style.css").read_text())
    page = page.replace("/*script*/", "".join((ASSETS / name).read_text() for name in SCRIPTS))
    route.fulfill(headers={key: value for key, value in response.headers.items() if key != "content-length"}, body=page)
