"""Keeps other vendors' loggers off the network, and their files in one folder."""

import os
import subprocess
from pathlib import Path

import psutil

OUTER_NAMESPACE = "PEERS_OUTER_NAMESPACE"
UNSHARE = [
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"),
]
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OTEL_SDK_DISABLED": "true",
    "TELEMETRY_ENABLED": "false",  # Rerun's traces. Its analytics are turned off by a command.
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


def is_isolated() -> bool:
    """Whether this is the namespace that `run_isolated` made, with only loopback up."""
    return (
        OUTER_NAMESPACE in os.environ
        and os.environ[OUTER_NAMESPACE] != _namespace()
        and [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    )


def require_isolation() -> None:
    if not is_isolated():
        raise SystemExit(
            "The loggers start only in a network namespace. Run: python -m benchmarks.peers"
        )


def run_isolated(command: list[str], home: Path) -> int:
    """Of the user's variables only PATH goes along, and so no key, account or setting."""
    try:
        subprocess.run([*UNSHARE, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()
        raise SystemExit(
            f"No network namespace can be made ({cause})."
            " Install util-linux and iproute2, and allow user namespaces."
        ) from None
    environment = {
        "PATH": os.environ.get("PATH", os.defpath),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "HOME": str(home),
        "TMPDIR": str(home),
        OUTER_NAMESPACE: _namespace(),
        **NO_TELEMETRY,
    }
    return subprocess.run([*UNSHARE, *command], env=environment, cwd=home).returncode


def _namespace() -> str:
    return os.readlink("/proc/self/ns/net")
