"""The sums that stand in for a thinned segment: named tables, as one gzipped `.npy` record."""

from __future__ import annotations

import contextlib
import dataclasses
import gzip
import io
import os
from typing import NamedTuple

import numpy as np

from stepscope.store.mapped import write_atomically
from stepscope.store.schema import Columns
from stepscope.store.segments import SUMS_SUFFIX, DamagedSegmentError, Segment

_FACTS = "segment"  # the table of one row that describes the others


class Sums(NamedTuple):
    """Tables by their names, and facts about the rows that they sum up."""

    tables: dict[str, Columns]
    start: float  # Unix seconds
    end: float
    shift: int  # nanoseconds that were added to the host's own clock, in all times
    transitions: int


def encode_sums(sealed: Segment, sums: Sums) -> bytes:
    facts = {name: np.array([getattr(sums, name)]) for name in Sums._fields[1:]}
    facts["checksum"] = np.array([sealed.checksum], "S16")
    tables = {_FACTS: facts, **sums.tables}
    # A column is one field, so that like values lie together and compress well.
    fields = [
        (table, [(name, values.dtype.str, values.shape) for name, values in columns.items()])
        for table, columns in tables.items()
    ]
    record = np.zeros((), fields)
    for table, columns in tables.items():
        for name, values in columns.items():
            record[table][name] = values
    content = io.BytesIO()
    np.save(content, record, allow_pickle=False)
    return gzip.compress(content.getvalue(), 6, mtime=0)


def sums_of(sealed: Segment) -> Segment:
    """Returns the file that a sealed segment becomes when it is thinned."""
    return dataclasses.replace(sealed, path=sealed.path.with_suffix(SUMS_SUFFIX))


def replace_by_sums(sealed: Segment, encoded: bytes) -> None:
    """Removes the rows once their sums are on disk and can be read. It can safely be repeated."""
    thinned = sums_of(sealed)
    write_atomically(thinned.path, encoded, durable=True)
    read_sums(thinned)
    with contextlib.suppress(OSError):  # Windows cannot open a folder.
        folder = os.open(sealed.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)  # After a power cut, the removal must not be there without the sums.
        finally:
            os.close(folder)
    sealed.path.unlink(missing_ok=True)


def read_sums(segment: Segment) -> Sums:
    data = segment.path.read_bytes()
    try:
        record = np.load(io.BytesIO(gzip.decompress(data)), allow_pickle=False)
        tables = {
            table: {name: record[table][name].copy() for name in record[table].dtype.names}
            for table in record.dtype.names
        }
        facts = {name: values.item() for name, values in tables.pop(_FACTS).items()}
        if facts["checksum"].decode() == segment.checksum:
            return Sums(tables, *(facts[name] for name in Sums._fields[1:]))
    except Exception:  # gzip checks its own CRC. It and numpy raise many types for damage.
        pass
    raise DamagedSegmentError("it does not match its checksum, so its sums were skipped")
