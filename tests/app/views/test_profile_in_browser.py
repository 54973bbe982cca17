"""The flame graph on the page and in the report."""

import json

import pytest
from playwright.sync_api import expect

from support import cli
from support.browsing import open_tab

pytestmark = pytest.mark.slow

SCRIPT = """
    import stepscope
    from support.slow_code import SlowEnv, pausing, train
    pause = pausing("in_sleep")  # Again and again, since steady sampling takes a while to begin.
    train(stepscope.watch(SlowEnv()), 2500, lambda step: pause(step % 500))
"""
# Whether a flame graph has a box for the function, in this colour if one is given.
HAS_BOX = """([name, colour]) => (window.Bokeh?.documents ?? [])
    .flatMap((one) => [...one.all_models])
    .some(({data}) => data?.function?.some(
        (one, row) => one === name && (!colour || data.colour[row] === colour)))"""


def test_the_page_and_the_report_show_where_pauses_are(programs, serve, visit, tmp_path):
    from stepscope_app.plots.flame import CONTRAST_COLOURS

    assert programs.run(SCRIPT).returncode == 0
    page = visit(serve())
    open_tab(page, "Profile")
    page.wait_for_function(HAS_BOX, arg=["in_sleep", None])
    page.get_by_text("Pauses against normal steps").click()
    expect(page.get_by_text("more than usual")).to_be_visible()
    page.wait_for_function(HAS_BOX, arg=["in_sleep", CONTRAST_COLOURS["more than usual"]])
    with page.expect_download() as download:
        page.get_by_text("Download for speedscope").click()
    frames = json.loads(download.value.path().read_text())["shared"]["frames"]
    assert "in_sleep" in {frame["name"] for frame in frames}

    done = cli("report", "-o", tmp_path / "report.html")
    assert "ERROR" not in done.stderr
    visit((tmp_path / "report.html").as_uri()).wait_for_function(HAS_BOX, arg=["in_sleep", None])
