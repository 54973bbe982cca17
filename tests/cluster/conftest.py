import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import ROOT, STEPSCOPE

# Ray listens on every address that it finds, so it gets a network with none but loopback.
ISOLATED = [
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"),
]


@pytest.fixture(scope="session")
def isolated():
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        pytest.fail(
            f"Ray is run only in a network namespace, and none can be made ({str(cause).strip()})."
            " Install util-linux and iproute2, and allow user namespaces.",
            pytrace=False,
        )
    return ISOLATED


@pytest.fixture
def ray_folder():
    """Not under `tmp_path`, which is too long for the path of a socket."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.fixture
def run_with_ray(programs, isolated, ray_folder):
    def run(source, launcher=False, env=None):
        environment = {
            "PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'tests' / 'cluster'}",
            "RAY_TMPDIR": str(ray_folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, it means "use loopback".
            "OMP_NUM_THREADS": "1",
            **(env or {}),
        }
        prefix = [*STEPSCOPE, "run", "--"] if launcher else []
        command = [*isolated, *prefix, sys.executable, programs.write(source)]
        process = programs.command(command, env=environment)
        stdout, stderr = process.communicate(timeout=280)
        assert process.returncode == 0, stderr[-8000:]
        return subprocess.CompletedProcess(command, 0, stdout, stderr)

    return run
