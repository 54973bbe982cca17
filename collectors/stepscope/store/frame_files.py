"""Finds files of frames that are cut short or have a damaged header, without reading pixels."""

from __future__ import annotations

import functools
import io
import math
from pathlib import Path

import numpy as np

from stepscope.store.layout import EVIDENCE_FOLDER, Host

_PREAMBLE_BYTES = 10  # of an .npy file; its last two give the length of the header


def damaged_frame_files(host: Host) -> list[Path]:
    paths = [*host.folder.glob(f"{EVIDENCE_FOLDER}/[!.]*.npy"), *host.folder.glob("*/ring-*.npy")]
    return [path for path in paths if not _is_whole(path)]


def _is_whole(path: Path) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            preamble = file.read(_PREAMBLE_BYTES)
            header = preamble + file.read(int.from_bytes(preamble[-2:], "little"))
            is_unused = preamble == bytes(_PREAMBLE_BYTES)  # A kill came as it was being made.
            return is_unused or file.seek(0, io.SEEK_END) == _expected_size(header)
    except OSError:
        return not path.exists()


@functools.lru_cache(maxsize=64)
def _expected_size(header: bytes) -> int | None:
    stream = io.BytesIO(header)
    try:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    except Exception:  # numpy raises many types for a damaged header
        return None
    return len(header) + math.prod(shape) * int(dtype.itemsize)
