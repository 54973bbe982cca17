"""Drives a real JupyterLab."""

import contextlib
import sys

from playwright.sync_api import expect

from support import free_port
from support.browsing import wait_until_listening

_OPTIONS = [
    "--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser",
    "--IdentityProvider.token=test", "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]  # fmt: skip
_FOLDERS = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
_KERNEL_IS_READY = """() => {
    const context = window.jupyterapp?.shell.currentWidget?.sessionContext
    return context?.isReady && context.session?.kernel?.status === "idle"
}"""


def new_notebook(*cells):
    import nbformat  # `make test` collects the tests without Jupyter.

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    return nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel)


@contextlib.contextmanager
def jupyterlab(programs, folder):
    """Serves the programs' folder, and gives a function from a notebook's name to its URL."""
    port = free_port()
    with (folder / "jupyter.log").open("w") as log:
        server = programs.command(
            [sys.executable, "-m", "jupyterlab", f"--port={port}", *_OPTIONS],
            env={name: str(folder / name) for name in _FOLDERS},
            stdout=log,
            stderr=log,
        )
    try:
        wait_until_listening(server, port)
        yield lambda name: f"http://127.0.0.1:{port}/doc/tree/{name}?token=test"
    finally:
        server.terminate()  # It ends its kernels, which are in process groups of their own.
        server.wait(60)


def wait_for_kernel(page):
    expect(page.locator(".jp-Cell").first).to_be_visible()
    page.wait_for_function(_KERNEL_IS_READY)


def command(page, name, cell=None, **arguments):
    """Gives a JupyterLab command, on the cell with that index, without waiting for its end."""
    page.evaluate(
        """([name, cell, values]) => {
            if (cell !== null) jupyterapp.shell.currentWidget.content.activeCellIndex = cell
            jupyterapp.commands.execute(name, values)
        }""",
        [name, cell, arguments],
    )


def save(page):
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")


def shut_kernel_down(page):
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
