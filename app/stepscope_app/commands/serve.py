"""`stepscope serve`: the dashboard, for this user of this machine only."""

from __future__ import annotations

import argparse
import socket

from stepscope.errors import StepscopeError
from stepscope.runinfo import catalog

ADDRESS = "127.0.0.1"
DEFAULT_PORT = 5006


def main(options: argparse.Namespace) -> int:
    import panel as pn

    from stepscope_app.views.server.page import page

    store = catalog.open_store(options.store)
    catalog.list_runs(store)  # An unreadable store is better told here than in a browser.
    port = _free_port(options.port)
    print(f"The dashboard is at http://{ADDRESS}:{port}/ (Ctrl-C stops it).", flush=True)
    pn.serve(
        {"/": lambda: page(store)},
        address=ADDRESS,
        port=port,
        title="stepscope",
        show=not options.no_browser,
        verbose=False,
        websocket_origin=[f"localhost:{port}", f"{ADDRESS}:{port}"],
    )
    return 0


def _free_port(wanted: int | None) -> int:
    """Returns the wanted port if it is free. With none wanted, the default or any free one."""
    for port in [DEFAULT_PORT, 0] if wanted is None else [wanted]:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((ADDRESS, port))
            except (OSError, OverflowError) as error:
                problem = getattr(error, "strerror", None) or error
                continue
            return int(probe.getsockname()[1])
    raise StepscopeError(f"Cannot serve on port {wanted}: {problem}. Choose another with --port.")
