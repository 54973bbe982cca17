"""The example notebooks, and live views in Jupyter."""

import sys

import pytest
from playwright.sync_api import expect

import stepscope
from support import ROOT, free_port
from support.browsing import finding, wait_until_listening

pytestmark = pytest.mark.slow

KERNEL_IS_READY = """() => {
    const context = jupyterapp.shell.currentWidget?.sessionContext
    return context?.isReady && context.session?.kernel?.status === "idle"
}"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("1-live-monitoring", "notebook-cartpole"),
        ("2-post-mortem", "Frames turn black mid-episode"),
        ("3-custom-analysis", "The reward is 0 throughout 3 episodes"),
    ],
)
def test_the_notebook_runs(name, expected, tmp_path, monkeypatch):
    import nbformat  # `make test` collects this file without Jupyter.
    from nbclient import NotebookClient

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert expected in str(outputs)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []


def test_a_live_view_stops_reading_before_python_exits(programs):
    result = programs.run(
        """
        import atexit, threading

        def say_who_is_left():
            print([one.name for one in threading.enumerate()].count("stepscope-view"))

        atexit.register(say_who_is_left)  # The first to register is the last to run.
        import stepscope
        from support import SceneEnv, play

        play(stepscope.watch(SceneEnv()), 2)
        stepscope.open_run().view("findings")
        say_who_is_left()
        """
    )
    assert (result.returncode, result.stdout.split()) == (0, ["1", "0"])


def test_a_widget_in_jupyterlab_updates_while_a_later_cell_trains(programs, visit, tmp_path):
    import nbformat

    cells = [
        """import os, stepscope
from support import SceneEnv, play, wait_for
blackout = lambda frame, episode, step: frame * (episode != 3 or step < 5)
env = stepscope.watch(SceneEnv(tamper=blackout))
stepscope.open_run().view()""",
        """play(env, 2)
wait_for(lambda: os.path.exists("go-on"), 250)
play(env, 3)
wait_for(lambda: os.path.exists("stop"), 250)""",
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel
    )
    nbformat.write(notebook, tmp_path / "live.ipynb")
    port = free_port()
    options = [
        "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}",
        "--expose-app-in-browser", "--IdentityProvider.token=test", "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]  # fmt: skip
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    with (tmp_path / "jupyter.log").open("w") as log:
        server = programs.command(
            [sys.executable, "-m", "jupyterlab", *options],
            env={name: str(tmp_path / name) for name in folders},
            stdout=log,
            stderr=log,
        )
    try:
        wait_until_listening(server, port)
        page = visit(
            f"http://127.0.0.1:{port}/doc/tree/live.ipynb?token=test", ignores_console=True
        )
        expect(page.locator(".jp-Cell")).to_have_count(2)
        page.wait_for_function(KERNEL_IS_READY)
        page.evaluate("void jupyterapp.commands.execute('notebook:run-cell-and-select-next')")
        expect(page.locator(".figures")).to_contain_text("0 steps")
        page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
        expect(page.locator(".figures")).to_contain_text("40 steps")
        (tmp_path / "go-on").touch()
        expect(page.locator(".figures")).to_contain_text("100 steps")
        expect(finding(page, "Blank frames")).to_contain_text("episode 3, step 5")
        assert stepscope.open_run().status == "running"

        (tmp_path / "stop").touch()
        finding(page, "Blank frames").click()
        expect(page.get_by_role("button", name="Whole run")).to_be_enabled()
    finally:
        server.terminate()  # It ends its kernel, which is in a process group of its own.
        server.wait(60)
