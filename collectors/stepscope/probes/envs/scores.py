"""Records the framework's own return of an episode, which monitors put into `info["episode"]`.

It is not the sum of the rewards where those are clipped or scaled, or each life is an episode.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepscope.probes.observations import arrays
from stepscope.probes.observations.source import Source
from stepscope.store import schema
from stepscope.store.schema import Array

# Gymnasium and Stable-Baselines3 use the first of each, ManiSkill the second.
_RETURN_KEYS = ("r", "return")
_LENGTH_KEYS = ("l", "episode_len")
_MAX_LENGTH = 2**32 - 1
# For more envs than this, numpy is quicker than a loop.
MAX_SEPARATE_SCORES = 4


def record_score(source: Source, info: Any, at: int, episode: int) -> None:
    """Writes the score of a single env's episode that has just ended, if `info` has one."""
    statistics = _get(info, "episode")
    if statistics is None:
        statistics = _get(_get(info, "final_info"), "episode")
    _write(source, statistics, None, at, episode, 0)


def record_member_scores(
    source: Source, info: Any, at: int, episodes: Array, members: list[int]
) -> None:
    """The same for some envs of a vector env, whose `info` is a list, or a dict of arrays."""
    if len(members) <= MAX_SEPARATE_SCORES or not _write_all(source, info, at, episodes, members):
        for member in members:
            _record_member_score(source, info, at, max(episodes.item(member), 0), member)


def _write_all(source: Source, info: Any, at: int, episodes: Array, members: list[int]) -> bool:
    """Writes the scores at once if they are as Gymnasium's vector wrapper gives them."""
    statistics = _get(info, "episode")
    columns = _get(statistics, "r"), _get(statistics, "l"), _get(info, "_episode")
    if _get(info, "final_info") is not None or not all(
        type(one) is np.ndarray and one.shape == episodes.shape and one.dtype.kind in "fiub"
        for one in columns
    ):
        return False
    chosen = np.array(members)
    chosen = chosen[columns[2][chosen] != 0]
    if len(chosen):
        rows, lengths = source.scores.next_rows(len(chosen)), columns[1][chosen]
        rows["start"], rows["score"], rows["member"] = at, columns[0][chosen], chosen
        rows["episode"] = np.maximum(episodes[chosen], 0)
        rows["length"] = np.where((lengths > 0) & (lengths <= _MAX_LENGTH), lengths, 0)
        rows["kind"] = schema.ROW
        source.scores.commit(len(chosen))
    return True


def _record_member_score(source: Source, info: Any, at: int, episode: int, member: int) -> None:
    for holder in (info,) if type(info) is list else (_get(info, "final_info"), info):
        try:
            if type(holder) is not list and isinstance(holder, Mapping):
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
        isinstance(info, (dict, Mapping)) and ("episode" in info or "final_info" in info)
    )


def _write(
    source: Source, statistics: Any, index: int | None, at: int, episode: int, member: int
) -> bool:
    score, length = _get(statistics, "r"), _get(statistics, "l")
    if index is not None or type(score) is not float or type(length) is not int:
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
