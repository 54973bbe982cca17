"""The words of a tape: what the program gave to an env, call by call.

A word is seven bytes and a kind. Each `reset` or `step` is a record: a word of a HEAD kind, and the
words after it. Records follow the calls one for one, and a PIN says which call the next is of.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepscope.store.schema import Array

PAYLOAD_BYTES, KIND_SHIFT = 7, 56
PAYLOAD_MASK = (1 << KIND_SHIFT) - 1

# Kinds that begin a record.
INTEGER = 1  # The action; of a vector env, that of its first env.
ARRAY = 2  # The payload is the number of a layout, and DATA holds the bytes.
VALUE = 3  # DATA holds the action as JSON. With none, the action was left out.
RESET = 4  # DATA, if any, holds the seed and options as JSON.
HEAD_KINDS = (INTEGER, ARRAY, VALUE, RESET)
NEXT_INTEGER = 5  # the action of a vector env's next env
DATA = 6
PIN = 7  # The start of the next record's call, in nanoseconds since the tape's event.
# What the innermost envs were given during the call. The payload's lowest byte is the member.
INNER_RESET = 8  # DATA, if any, holds JSON of the seed, options and random state, then a 0 and more
INNER_STEP = 9  # Its action follows, with INNER added to its kind.
CHECK = 10  # Bytes 1 and 2 are a check of what that call returned.
INNER = 10
MAX_KIND = INNER + VALUE

_NUMBER_KINDS = "biuf"
_MAX_DEPTH = 16


def word(kind: int, payload: int = 0) -> bytes:
    return (kind << KIND_SHIFT | payload & PAYLOAD_MASK).to_bytes(8, "little")


def data_words(data: bytes) -> bytes:
    """Returns the DATA words of some bytes. The last one is padded with zeros."""
    kind = bytes([DATA])
    pieces = [data[at : at + PAYLOAD_BYTES] for at in range(0, len(data), PAYLOAD_BYTES)]
    return kind.join(pieces) + bytes(-len(data) % PAYLOAD_BYTES) + kind if data else b""


def data_of(words: Array) -> bytes:
    return words.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :PAYLOAD_BYTES].tobytes()


def signed_payloads(words: Array) -> Array:
    signed: Array = (words << np.uint64(8)).view(np.int64) >> 8
    return signed


def to_json(value: object) -> bytes:
    """Returns numbers, text, arrays and their containers as JSON. Raises TypeError for all else."""
    return json.dumps(to_plain(value), separators=(",", ":")).encode()


def to_plain(value: object, depth: int = 0) -> Any:
    """Returns JSON data in which tuples, dicts and arrays keep their types."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in _NUMBER_KINDS:
        is_scalar = isinstance(value, np.generic)
        return {"scalar" if is_scalar else "array": value.tolist(), "dtype": value.dtype.str}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if depth < _MAX_DEPTH and isinstance(value, (list, tuple)):
        items = [to_plain(item, depth + 1) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        return {"dict": [to_plain(list(pair), depth + 1) for pair in value.items()]}
    raise TypeError(f"a {type(value).__name__}")


def from_plain(value: Any) -> Any:
    """Undoes `to_plain`. It makes nothing but those types, whatever the data says."""
    if isinstance(value, list):
        return [from_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(from_plain(value["tuple"]))
    if "dict" in value:
        return dict(from_plain(value["dict"]))
    array = np.array(value.get("array", value.get("scalar")), number_type(value["dtype"]))
    return array if "array" in value else array[()]


def number_type(name: str) -> np.dtype[Any]:
    dtype = np.dtype(str(name))
    if dtype.kind not in _NUMBER_KINDS:
        raise ValueError(f"{name!r} is no type of numbers")
    return dtype
