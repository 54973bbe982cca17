"""Which OpenMP, BLAS, GL and CUDA libraries a process has loaded."""

from __future__ import annotations

import os
import re

from stepscope import system
from stepscope.interruptions import tolerating

_FAMILIES = {
    "openmp": r"(lib)?(gomp|iomp5|omp|vcomp)",
    "blas": r"(lib)?(scipy_)?(openblas|mkl_rt|mkl_core|blis|flexiblas|blas|Accelerate)",
    "gl": r"(lib)?(GL|EGL|GLX|OSMesa|OpenGL|opengl32|glfw|GLEW|vulkan|nvidia-e?glcore)",
    "cuda": r"(libcuda|nvcuda)",  # the driver's own, which all that computes on a GPU loads
}
_PATTERNS = {family: re.compile(rf"{pattern}(md)?[-_.\d]") for family, pattern in _FAMILIES.items()}


def library_family(path: str) -> str | None:
    """Returns "openmp", "blas", "gl" or "cuda" for such a shared library, and else None."""
    name = re.split(r"[\\/]", path)[-1]
    if ".cpython-" in name or not re.search(r"\.(so|dll|dylib)\b", name, re.I):
        return None
    return next((family for family, pattern in _PATTERNS.items() if pattern.match(name)), None)


def library_kilobytes(pid: int) -> int | None:
    """Returns the size of the loaded libraries, a cheap sign of a new one; None if unknown."""
    if system.LINUX:
        with tolerating(OSError, IndexError), open(f"/proc/{pid}/status", "rb") as status:
            return int(status.read().partition(b"VmLib:")[2].split()[0])
    return None


def loaded_libraries(pid: int) -> list[str]:
    return sorted(path for path in mapped_files(pid) if library_family(path))


def mapped_files(pid: int) -> set[str]:
    if system.LINUX:
        # Unlike psutil, this does not have the kernel count every mapping's pages.
        with tolerating(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            found = {line[line.find(b"/") :] for line in maps if b".so" in line}
            return {os.fsdecode(path.rstrip(b"\n")) for path in found}
        return set()
    import psutil

    with tolerating(OSError, psutil.Error, AttributeError):  # macOS has no memory_maps.
        return {mapping.path for mapping in psutil.Process(pid).memory_maps()}
    return set()
