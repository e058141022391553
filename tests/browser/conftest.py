import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Browser, expect, sync_playwright

pytest.register_assert_rewrite("harness")

from harness import PATIENCE, Agent, Tab  # noqa: E402

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[*QUIET, "--disable-sync", "--no-first-run"],
            env={"PATH": os.environ["PATH"], "HOME": home},
            # As root, Chromium starts only without its sandbox.
            chromium_sandbox=os.geteuid() != 0,
        )
        yield browser
        browser.close()


@pytest.fixture
def agent() -> Iterator[Agent]:
    # Not under $TMPDIR: the paths of the agent's sockets must stay short.
    with tempfile.TemporaryDirectory(prefix="browser.", dir="/tmp") as home:
        agent = Agent(Path(home))
        agent.start()
        yield agent
        agent.close()


@pytest.fixture
def tab(browser: Browser, agent: Agent) -> Iterator[Tab]:
    """Fails any test in which the page logged an error, or asked anything of another origin."""
    tab = Tab(browser, agent)
    yield tab
    tab.context.close()
    tab.check()
