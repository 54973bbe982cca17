"""What the manifest says about the program: enough to run it again, and no secret."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from stepscope import system

ALLOWED_VARIABLES = (
    "CONDA_DEFAULT_ENV", "CUDA_LAUNCH_BLOCKING", "CUDA_VISIBLE_DEVICES", "DISPLAY", "EGL_DEVICE_ID",
    "JAX_PLATFORMS", "KMP_DUPLICATE_LIB_OK", "LD_PRELOAD", "LOCAL_RANK", "MKL_NUM_THREADS",
    "MUJOCO_EGL_DEVICE_ID", "MUJOCO_GL", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS",
    "PYOPENGL_PLATFORM", "PYTHONHASHSEED", "PYTORCH_CUDA_ALLOC_CONF", "RANK", "SDL_VIDEODRIVER",
    "SLURM_JOB_ID", "SLURM_PROCID", "WORLD_SIZE", "XLA_PYTHON_CLIENT_PREALLOCATE",
)  # fmt: skip

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(password|passwd|secret|token|(api|access|secret|wandb)[-_]?key)$", re.I
)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]+:)[^/@\s]+@")
_MAX_CONFIG_DEPTH = 8


def describe_program(command: Sequence[str] | None = None) -> dict[str, Any]:
    if command is None:
        command = getattr(sys, "orig_argv", None) or [sys.executable, *sys.argv]
    return {
        "command": without_secrets(command),
        "cwd": os.getcwd(),
        "host": system.host_name(),
        "user": next(filter(None, map(os.environ.get, ("USER", "USERNAME", "LOGNAME"))), None),
        "python": sys.version.split()[0],
        "platform": sys.platform,
        "git_commit": _git_commit(),
        "packages": _packages(),
        "environment": {name: os.environ[name] for name in ALLOWED_VARIABLES if name in os.environ},
    }


def without_secrets(command: Sequence[str]) -> list[str]:
    cleaned = []
    hide_next = False
    for word in command:
        name, equals, _ = word.partition("=")
        is_secret = bool(_SECRET_NAME.search(name))
        if hide_next:
            cleaned.append(HIDDEN)
        elif is_secret and equals:
            cleaned.append(f"{name}={HIDDEN}")
        else:
            cleaned.append(_URL_PASSWORD.sub(rf"\1{HIDDEN}@", word))
        hide_next = is_secret and not equals and word.startswith("-")
    return cleaned


def plain_config(value: object, depth: int = 0) -> Any:
    """JSON data for a dict, a dataclass, an argparse namespace or whatever they hold."""
    if isinstance(value, str):
        return _URL_PASSWORD.sub(rf"\1{HIDDEN}@", value)
    if value is None or isinstance(value, (bool, int)):
        return value
    if isinstance(value, float):
        return value if value - value == 0 else str(value)
    try:
        if depth < _MAX_CONFIG_DEPTH:
            if hasattr(type(value), "__dataclass_fields__"):
                value = {name: getattr(value, name) for name in value.__dataclass_fields__}  # type: ignore[attr-defined]
            elif type(value).__name__.endswith("Namespace"):
                value = vars(value)
            if isinstance(value, Mapping):
                return {
                    str(key): HIDDEN
                    if isinstance(item, str) and _SECRET_NAME.search(str(key))
                    else plain_config(item, depth + 1)
                    for key, item in value.items()
                }
            if isinstance(value, (list, tuple, set, frozenset)):
                return [plain_config(item, depth + 1) for item in value]
            if type(value).__module__ == "numpy" and getattr(value, "size", 1e9) <= 100:
                return plain_config(value.tolist(), depth + 1)  # type: ignore[attr-defined]
        return plain_config(str(value)[:500])
    except Exception:
        return f"<{type(value).__name__}>"


def _git_commit() -> str | None:
    import subprocess

    script = os.path.dirname(os.path.abspath(sys.argv[0])) if sys.argv and sys.argv[0] else "."
    for folder in dict.fromkeys((os.getcwd(), script)):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                ["git", "rev-parse", "HEAD"],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=1,
                check=True,
            ).stdout.strip()
    return None


def _packages() -> dict[str, str]:
    """From folder names, which takes a millisecond where `importlib.metadata` takes a hundred."""
    versions: dict[str, str] = {}
    for folder in reversed(sys.path):
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                stem, extension = os.path.splitext(entry)
                if extension in (".dist-info", ".egg-info") and "-" in stem:
                    name, version = stem.split("-")[:2]
                    versions[name.lower().replace("_", "-")] = version
    return dict(sorted(versions.items()))
