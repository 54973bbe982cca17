import sys

import pytest
from playwright.sync_api import sync_playwright

from support import ROOT, free_port
from support.browsing import BROWSER_FLAGS, Visit, wait_until_listening


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        started = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        yield started
        started.close()


@pytest.fixture
def visit(browser):
    """Opens pages. None may log an error or ask another host for anything."""
    visits = []

    def open_page(url, **options):
        visits.append(Visit(browser, url, **options))
        return visits[-1].page

    yield open_page
    for one in visits:
        one.page.context.close()
    assert [problem for one in visits for problem in one.problems] == []


@pytest.fixture
def serve(programs, tmp_path):
    """Starts `panel serve app` on the test's store, and gives its address."""
    log = tmp_path / "server.log"

    def start(*arguments):
        port = free_port()
        command = [sys.executable, "-m", "panel", "serve", "app", "--port", port]
        with log.open("w") as output:
            server = programs.command(
                [*command, "--address", "127.0.0.1", *arguments],
                cwd=ROOT,
                stdout=output,
                stderr=output,
            )
        wait_until_listening(server, port)
        return f"http://127.0.0.1:{port}/app"

    yield start
    assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()
