"""Builds the accelerator of the fast path. Where that fails, the package is pure Python."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path(__file__).parent / "stepscope" / "probes" / "envs" / "_accelerator.c"
# Named for this very Python, since another one, above all a free-threaded one, may crash on it.
LIBRARY = f"_accelerator{sysconfig.get_config_var('EXT_SUFFIX')}"


class AcceleratorHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory()
        if sys.platform != "linux" or sysconfig.get_config_var("Py_GIL_DISABLED"):
            return
        library = Path(SOURCE.parent if version == "editable" else self._scratch.name, LIBRARY)
        command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-fno-plt", "-shared", "-fPIC"]
        command += [f"-I{sysconfig.get_path('include')}", str(SOURCE), "-o", str(library)]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"stepscope is built without its accelerator: {error}")
            return
        if version != "editable":
            # Any other Python does without it.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][str(library)] = f"stepscope/probes/envs/{LIBRARY}"

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()
