import subprocess
import sys

import pytest

from support import ROOT, STEPSCOPE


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
