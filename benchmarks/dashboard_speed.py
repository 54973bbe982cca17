"""The dashboard on a long run against a short one: `python benchmarks/dashboard_speed.py`.

Painting is timed in a real browser, from the request to lanes and verdict on the page, with a
warm server and a new session each time. Zooms and live updates are timed on the server.
"""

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

from stepscope.runinfo.overview import overviews
from stepscope_app.data.run_data import RunData
from stepscope_app.views.base.selection import Selection
from stepscope_app.views.dashboard import Dashboard

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import free_port
from support.browsing import BROWSER_FLAGS, drawn, wait_until_listening
from support.synthetic import SLOW_STEP_SECONDS, SyntheticRun

SHORT, LONG = 10_000, 10_000_000
RUNS_IN_A_STORE = 500


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def report(name, measured, reference, target):
    print(f"{name:58}{measured:8.3f} s{reference:8.3f} s{measured / reference:7.2f}x{target:>8}")


def painting(store):
    port = free_port()
    command = [sys.executable, "-m", "stepscope", "serve", "--no-browser", "--port", str(port)]
    server = subprocess.Popen([*command, "--store", store], stdout=subprocess.DEVNULL)
    try:
        wait_until_listening(server, port)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=BROWSER_FLAGS
            )
            page = browser.new_page()

            def paint(name):
                page.goto(f"http://127.0.0.1:{port}/?run={name}")
                page.locator(".legend", has_text="Time split").wait_for()
                page.locator("h1", has_text="No fault found").wait_for()

            paint("short")
            times = {"short": [], "long": []}
            peak = 0
            for name in [*times] * 3:
                times[name].append(timed(lambda name=name: paint(name)))
                peak = max(peak, psutil.Process(server.pid).memory_info().rss)
            slowest = max(drawn(page, "LatencyLane", "top"))
    finally:
        server.kill()
    medians = [statistics.median(times[name]) for name in ("long", "short")]
    report("paint: ten million steps, against ten thousand", *medians, "3x")
    print(f"server's memory after 7 sessions: {peak / 1e6:.0f} MB (target: under 1,000)")
    print(f"slowest step drawn, zoomed out: {slowest:.3f} s (injected: {SLOW_STEP_SECONDS} s)")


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
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        SyntheticRun(store, "short").add(SHORT, slow_step=SHORT // 3).finish()
        long = SyntheticRun(store, "long").add(LONG, slow_step=LONG // 3).finish()
        painting(store)
        zooming(long.path)
        updating(Path(folder, "live"))
        listing(Path(folder, "many"))


if __name__ == "__main__":
    main()
