"""A network namespace for programs that listen on every address or call home."""

import subprocess

import pytest

ISOLATED = [
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"),
]


def isolating_command():
    """Returns the start of a command that runs with no network but its own loopback."""
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        pytest.fail(
            f"This is run only in a network namespace, and none can be made ({str(cause).strip()})."
            " Install util-linux and iproute2, and allow user namespaces.",
            pytrace=False,
        )
    return ISOLATED
