"""The dashboard's speed: `python benchmarks/dashboard_speed.py [--first-paint]`.

Painting is timed in a real browser, from the request to lanes and verdict on the page. First paint
compares a short run with a bare Panel page, each time with a new server and a new browser cache.
A long run is compared with a short one on a warm server. Zooms and live updates are timed on the
server.
"""

import argparse
import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from stepscope import words
from stepscope.runinfo.overview import overviews
from stepscope_app.data.run_data import RunData
from stepscope_app.views.base.selection import Selection
from stepscope_app.views.dashboard import Dashboard

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import ROOT, free_port
from support.browsing import BROWSER_FLAGS, drawn, wait_until_listening
from support.synthetic import SLOW_STEP_SECONDS, SyntheticRun

SHORT, LONG = 10_000, 10_000_000
RUNS_IN_A_STORE = 500
BARE_PAGE = f"""
import numpy as np
import panel as pn
from bokeh.plotting import figure

plot = figure(name="plot")
plot.line(np.arange({SHORT}), np.random.default_rng(0).random({SHORT}))
pn.pane.Bokeh(plot).servable()
"""
# Notes when each part is first on the page. It runs in the page, since Playwright's own waiting
# looks only every 100 to 500 ms. A plot counts once it has been painted.
WATCH_PAINTING = """
window.painted = {}
new PerformanceObserver((entries) => {
  // The page's HTML already holds the verdict and the findings.
  const [{startTime}] = entries.getEntries()
  if (document.querySelector(".preview")) painted.preview ??= startTime
}).observe({type: "largest-contentful-paint"})
const watch = () => {
  for (const view of window.Bokeh?.index?.all_views() ?? []) {
    const {model, shadow_el} = view
    const shows = (selector) => shadow_el?.querySelector(selector)?.checkVisibility(
      {visibilityProperty: true}
    )
    const isVerdict = /No fault found/.test(model.text) && shows(".verdict h1")
    const isFindings = /No findings|finding /.test(model.text) && shows(".empty, .finding")
    const isPlot = ["plot", "timeline"].includes(model.name) && view.has_finished()
    if (isVerdict) painted.verdict ??= performance.now()
    if (isFindings) painted.findings ??= performance.now()
    if (isPlot) painted.plot ??= performance.now()
  }
  setTimeout(watch, 10)
}
watch()
"""
COUNT_MODELS_AND_STYLES = """() => {
  const count = (root) => [...root.querySelectorAll("*")].reduce(
    (sum, one) => sum + one.matches("style, link") + (one.shadowRoot ? count(one.shadowRoot) : 0), 0
  )
  return {models: Bokeh.documents[0].all_models.size, styles: count(document)}
}"""


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def report(name, measured, reference, target):
    print(f"{name:58}{measured:8.3f} s{reference:8.3f} s{measured / reference:7.2f}x{target:>8}")


@contextlib.contextmanager
def serving(*arguments):
    """Runs `python -m` with these arguments, and gives its process and address once it listens."""
    port = free_port()
    command = [sys.executable, "-m", *arguments[:2], "--port", str(port), *arguments[2:]]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until_listening(server, port)
        yield psutil.Process(server.pid), f"http://127.0.0.1:{port}/"
    finally:
        server.kill()
        server.wait()


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=BROWSER_FLAGS
        )


def new_page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 1000})
    page.set_default_timeout(120_000)
    page.add_init_script(WATCH_PAINTING)
    return page


def paint(page, url, parts=("verdict", "findings", "plot")):
    """Returns the seconds from the request until each part is on the page, and until `all` are."""
    page.goto(url, wait_until="commit")
    page.wait_for_function(
        "(parts) => parts.every((one) => window.painted?.[one])", arg=list(parts)
    )
    seconds = {part: page.evaluate(f"painted.{part}") / 1000 for part in parts}
    preview = page.evaluate("painted.preview ?? NaN") / 1000
    return {**seconds, "all": max(seconds.values()), "preview": preview}


def first_paint(store, repeats):
    """Compares under `panel serve`, where the first request also pays for the app's imports."""
    bare = store.parent / "bare.py"
    bare.write_text(BARE_PAGE)
    panel_serve = "panel", "serve", "--address", "127.0.0.1"
    cases = {
        "bare": ([*panel_serve, bare], "bare", ["plot"]),
        "panel serve app": ([*panel_serve, ROOT / "app", "--args", "--store", store], "app"),
        "stepscope serve": (["stepscope", "serve", "--no-browser", "--store", store], ""),
    }
    results = {name: [] for name in cases}
    with chromium() as browser:
        for name in [*cases] * repeats:
            arguments, path, *parts = cases[name]
            with new_page(browser) as page, serving(*arguments) as (_, address):
                seconds = paint(page, f"{address}{path}?run=short", *parts)
                results[name].append(seconds | page.evaluate(COUNT_MODELS_AND_STYLES))
    medians = {
        name: {key: statistics.median(one[key] for one in runs) for key in runs[0]}
        for name, runs in results.items()
    }
    for name in list(cases)[1:]:
        one = medians[name]
        report(
            f"first paint, cold `{name}`, against bare Panel",
            one["all"],
            medians["bare"]["all"],
            "2x",
        )
        shown, live = one["preview"], max(one["verdict"], one["findings"])
        print(f"  verdict and findings: shown after {shown:.3f} s, live after {live:.3f} s")
    for name in list(cases)[:2]:
        one = medians[name]
        print(f"  {name}: {one['models']:,.0f} models and {one['styles']:,.0f} style tags by then")


def painting(store):
    command = "stepscope", "serve", "--no-browser", "--store", store
    with serving(*command) as (server, address), chromium() as browser:
        page = new_page(browser)
        paint(page, f"{address}?run=short")
        times = {"short": [], "long": []}
        peak = 0
        for name in [*times] * 3:
            times[name].append(paint(page, f"{address}?run={name}")["all"])
            peak = max(peak, server.memory_info().rss)
        tooltips = drawn(page, "LatencyLane", "text")
    medians = [statistics.median(times[name]) for name in ("long", "short")]
    report("paint: ten million steps, against ten thousand", *medians, "3x")
    print(f"server's memory after 7 sessions: {peak / 1e6:.0f} MB (target: under 1,000)")
    slow = words.duration(SLOW_STEP_SECONDS)
    print(f"the one step of {slow} is drawn, zoomed out: {f'step: {slow}' in tooltips}")


def opened(path):
    selection = Selection(RunData(path))
    Dashboard(selection)
    selection.refresh()
    return selection


def zooming(path):
    selection = opened(path)
    start, end = selection.data.time_range()
    files = [str(file) for file in path.glob("hosts/*/*/calls-*.parquet")]
    query = "select time // $2, min(duration), max(duration) from read_parquet($1) group by 1"
    width = int((end - start) * 1e9 / 600)
    scan = statistics.median(
        timed(lambda: duckdb.execute(query, [files, width]).fetchall()) for _ in range(5)
    )
    random = np.random.default_rng(0)
    for share in (0.9, 0.1, 0.014, 0.0001):
        firsts = start + random.uniform(0, 1 - share, 5) * (end - start)
        zooms = [
            timed(
                lambda first=first, share=share: selection.change(
                    window=(first, first + share * (end - start))
                )
            )
            for first in firsts
        ]
        report(
            f"zoom to {share:.2%} of it, against a bare min/max scan",
            statistics.median(zooms),
            scan,
            "2x",
        )


def updating(store):
    """Each update finds 25,000 new steps: a second of the synthetic run."""
    runs = [SyntheticRun(store, "live").add(steps) for steps in (LONG, 20 * SHORT)]
    selections = [opened(run.path) for run in runs]
    rows, findings = ([], []), ([], [])
    for _ in range(15):
        for index, (run, selection) in enumerate(zip(runs, selections, strict=True)):
            run.add(25_000)
            rows[index].append(timed(selection.refresh_rows))
            findings[index].append(timed(selection.refresh_findings))
    report(
        "live update: after ten million steps, against early", *map(statistics.median, rows), "1x"
    )
    report(
        "  its findings, which take at most a sixth of the time",
        *map(statistics.median, findings),
        "",
    )


def listing(store):
    original = SyntheticRun(store, "run").add(SHORT).finish().path
    for number in range(1, RUNS_IN_A_STORE):
        shutil.copytree(original, store / f"copy-{number}")
    with_steps = timed(lambda: overviews(store))
    for segment in store.glob("*/hosts/*/*/calls-*"):
        segment.unlink()
    assert all(run.steps >= SHORT for run in overviews(store))
    report(
        "list 500 runs, against the same with their steps deleted",
        with_steps,
        timed(lambda: overviews(store)),
        "1x",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-paint", action="store_true", help="measure only the first paint")
    parser.add_argument("--repeats", type=int, default=5, help="of each first paint")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        SyntheticRun(store, "short").add(SHORT, slow_step=SHORT // 3).finish()
        first_paint(store, options.repeats)
        if options.first_paint:
            return
        long = SyntheticRun(store, "long").add(LONG, slow_step=LONG // 3).finish()
        painting(store)
        zooming(long.path)
        updating(Path(folder, "live"))
        listing(Path(folder, "many"))


if __name__ == "__main__":
    main()
