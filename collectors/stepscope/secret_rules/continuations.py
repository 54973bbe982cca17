"""Finds the secrets that are named by the line before theirs: in YAML, or after `password=`."""

from __future__ import annotations

from stepscope.secret_rules import Span, assignments, names
from stepscope.secret_rules.names import JUDGED_CHARS
from stepscope.secret_rules.patterns import lazy

# The ends of a line whose value may come on the next.
OPEN_ENDS = ("=", ":", "= ", ": ")
# The field that holds the value in W&B's config.yaml and in Kubernetes' `env`.
VALUE_FIELD = "value:"
# W&B writes this line between a name and its value.
EMPTY_DESCRIPTION = "desc: null"

_YAML_NAME = lazy(r"""[ -]*(?:name: ["']?([\w.-]+)["']?|([\w.-]+):)""")
_YAML_VALUE = lazy(rf" {{0,80}}{VALUE_FIELD} +")
# An empty variable may be followed by the next one, by a path, or by a field of a log line.
_FIRST_WORD = lazy(r"""[ \t]{0,80}["']?(\w[^\s"'=:,]*={0,2})["']?,?(?=(\r?\n|\Z)|\s)""")


def secret_of_line(text: str, start: int) -> Span | None:
    """Returns the secret of the line at `start`, if the line before names it."""
    return secret_after(text[max(0, start - JUDGED_CHARS) : start - 1], text, start)


def secret_after(earlier: str, text: str, start: int) -> Span | None:
    """Returns the secret of the line at `start`, if the end of the earlier text names it."""
    earlier = earlier[-JUDGED_CHARS:].rstrip(" \r")
    if field := _YAML_VALUE.match(text, start):
        if earlier.endswith(EMPTY_DESCRIPTION):
            earlier = earlier.rpartition("\n")[0].rstrip("\r")
        named = _YAML_NAME.fullmatch(earlier.rpartition("\n")[2])
        return named and assignments.value_of(named[1] or named[2], text, field.end())
    if not earlier.endswith(OPEN_ENDS):
        return None
    before_sign = earlier[:-1].rstrip(" \"'")
    name = before_sign[len(before_sign.rstrip(names.NAME_CHARACTERS)) :]
    if not names.is_sure(name) or not (word := _FIRST_WORD.match(text, start)):
        return None
    # The value may just be empty, so the next line must not read like an ordinary one.
    is_alone = word[2] is not None
    if word[1].endswith("=") and word[1].isupper():
        return None
    if earlier.endswith(":"):
        is_secret = is_alone and names.looks_random(word[1])
    else:
        is_secret = names.looks_random(word[1]) or (is_alone and names.is_unlike_a_word(word[1]))
    return word.span(1) if is_secret else None
