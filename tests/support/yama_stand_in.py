"""A Python whose py-spy is refused as Yama does at scope 1, on a kernel that may have no Yama.

It may read a process only if it descends from the one that this has named. A preloaded library
notes those grants, and a script in py-spy's place checks them.
"""

import subprocess
import sys
from pathlib import Path

from stepscope.monitor.samplers.py_spy import find_py_spy

NOTING = r"""
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int prctl(int option, long second, long third, long fourth, long fifth) {
    if (option != 0x59616d61) return syscall(SYS_prctl, option, second, third, fourth, fifth);
    char path[4096];
    snprintf(path, sizeof path, "%s/grant-%d", getenv("YAMA_GRANTS"), getpid());
    FILE *grant = fopen(path, "w");
    fprintf(grant, "%ld\n", second);
    return fclose(grant);
}
"""
CHECKING = """#!/bin/sh
for word; do case $word in --pid=*) target=${{word#--pid=}};; esac; done
read tracer 2>/dev/null <"$YAMA_GRANTS/grant-$target"
pid=$$
while [ "$pid" -gt 1 ]; do
    [ "$pid" = "$tracer" ] && exec "{py_spy}" "$@"
    read _ _ _ pid _ <"/proc/$pid/stat"
done
echo "Permission Denied: Try running again with elevated permissions" >&2
exit 1
"""


def build(compiler, folder):
    """Returns that Python, and the environment variables that it needs."""
    programs = folder / "bin"
    programs.mkdir(parents=True)
    (programs / "python").symlink_to(sys.executable)
    for name in ("lib", "pyvenv.cfg"):
        (folder / name).symlink_to(Path(sys.prefix, name))
    (programs / "py-spy").write_text(CHECKING.format(py_spy=find_py_spy()))
    (programs / "py-spy").chmod(0o755)
    source, library = folder / "yama.c", folder / "yama.so"
    source.write_text(NOTING)
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return programs / "python", {"LD_PRELOAD": str(library), "YAMA_GRANTS": str(folder)}
