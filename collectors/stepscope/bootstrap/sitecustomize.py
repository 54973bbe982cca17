"""`stepscope run` puts this folder on PYTHONPATH, so every Python of the program starts here."""

import importlib
import os
import sys


def _run_users_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _install_autowatch() -> None:
    try:
        from stepscope.integrations import autowatch
    except Exception as error:
        if os.environ.get("_STEPSCOPE_LAUNCHER") == str(os.getppid()):
            print(
                f"stepscope: {sys.executable} cannot import stepscope ({error}), so its envs are"
                " not watched. Install stepscope for that Python.",
                file=sys.stderr,
            )
    else:
        autowatch.install()


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _here]
try:
    _run_users_sitecustomize()
finally:
    _install_autowatch()
