"""What the tests of alerts share: a local HTTP server, and the parts of their programs."""

import contextlib
import http.server
import json
import os
import threading

import psutil

from support import ROOT, wait_for

SECRET = "s3cr3tT0ken"
PRELUDE = """
    import os, sys, time
    import stepscope
    from support import SceneEnv, play
    def wait_for_file():
        while not os.path.exists("go"):
            time.sleep(0.05)
"""
BLACK = "SceneEnv(30, lambda frame, episode, step: frame * (episode < 2 or step < 5))"


class Inbox(list):
    """The messages that its `url` has taken. While `is_down`, it counts them as `refused`."""

    address = url = ""
    is_down = False
    refused = 0


@contextlib.contextmanager
def serve_inbox():
    inbox = Inbox()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_down = inbox.is_down
            if is_down:
                inbox.refused += 1
            else:
                inbox.append(message)
            self.send_response(503 if is_down else 200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        inbox.address = f"127.0.0.1:{server.server_port}"
        inbox.url = f"json://{inbox.address}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield inbox
        server.shutdown()


def side_processes(store, module):
    """Returns the processes that run one of stepscope's modules for this store."""
    commands = {
        process: " ".join(process.info["cmdline"] or ())
        for process in psutil.process_iter(["cmdline"])
    }
    return [process for process, line in commands.items() if module in line and str(store) in line]


def wait_for_followers(store):
    wait_for(lambda: not side_processes(store, "alerts.follower"), poll_seconds=0.2)


def slim_paths(programs):
    """Returns the variables under which a program finds no reader."""
    (programs.folder / "slim").mkdir(exist_ok=True)
    programs.write("raise ModuleNotFoundError(name='pandas')", "slim/pandas.py")
    paths = [programs.folder / "slim", ROOT / "tests", os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
