"""Records the framework's own return of an episode, which monitors put into `info["episode"]`.

It is not the sum of the rewards where those are clipped or scaled, or each life is an episode.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepscope.probes.observations import arrays
from stepscope.probes.observations.source import Source
from stepscope.store import schema

# Gymnasium and Stable-Baselines3 use the first of each, ManiSkill the second.
_RETURN_KEYS = ("r", "return")
_LENGTH_KEYS = ("l", "episode_len")
_MAX_LENGTH = 2**32 - 1


def record_score(source: Source, info: Any, at: int, episode: int) -> None:
    """Writes the score of a single env's episode that has just ended, if `info` has one."""
    statistics = _get(info, "episode")
    if statistics is None:
        statistics = _get(_get(info, "final_info"), "episode")
    _write(source, statistics, None, at, episode, 0)


def record_member_score(source: Source, info: Any, at: int, episode: int, member: int) -> None:
    """The same for one env of a vector env, whose `info` is a list, or a dict of arrays."""
    for holder in (_get(info, "final_info"), info):
        try:
            if isinstance(holder, Mapping):
                mask = holder.get("_episode")
                is_own = mask is None or arrays.to_number(mask[member], source.options.copy_gpu)
                statistics, index = holder.get("episode") if is_own else None, member
            else:
                statistics, index = _get(holder[member], "episode"), None
        except (LookupError, TypeError):
            continue
        if _write(source, statistics, index, at, episode, member):
            return


def may_hold_scores(info: Any) -> bool:
    """A quick check that spares a loop over the envs of a large vector env."""
    return isinstance(info, (list, tuple)) or (
        isinstance(info, Mapping) and ("episode" in info or "final_info" in info)
    )


def _write(
    source: Source, statistics: Any, index: int | None, at: int, episode: int, member: int
) -> bool:
    score = _number(source, statistics, _RETURN_KEYS, index)
    if score is None:
        return False
    length = _number(source, statistics, _LENGTH_KEYS, index) or 0
    length = int(length) if 0 < length <= _MAX_LENGTH else 0
    source.scores.append(at, score, episode, length, member, schema.ROW)
    return True


def _number(
    source: Source, statistics: Any, keys: tuple[str, ...], index: int | None
) -> float | None:
    for key in keys:
        value = _get(statistics, key)
        if value is not None:
            try:
                own = value if index is None else value[index]
            except (LookupError, TypeError):
                return None
            return arrays.to_number(own, source.options.copy_gpu)
    return None


def _get(holder: Any, key: str) -> Any:
    return holder.get(key) if type(holder) is dict or isinstance(holder, Mapping) else None
