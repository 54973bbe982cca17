"""What came with a finding: the signals in which its cases differ from their healthy controls.

The test is exact. If a signal has nothing to do with the fault, each case's rank among its own
controls is as likely to be any of theirs, so the distribution of the ranks' sum is known.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope import words
from stepscope.store.schema import Array
from stepscope_app.findings import matching
from stepscope_app.findings.matching import Matched
from stepscope_app.findings.model import Association, Finding, spans_of
from stepscope_app.findings.signals import COUNT, LENGTH, LEVEL, Signal, signals_around
from stepscope_app.runs.data import RunData

# The chance of any false association for one finding. It is divided among the signals.
SIGNIFICANCE = 0.01
# A difference must show in this share of the cases, so that "follows" is true of the fault.
LEAST_SHARE = 0.5
# A wait is longer than usual at this factor.
LONGER_FACTOR = 1.5
# Something that happens is worth naming only if at most this share of healthy moments has it.
RARE_SHARE = 0.25
# For a lone onset no test has any power, so a signal must exceed all of this many controls by far.
FEWEST_LONE_CONTROLS = 30
LONE_FACTOR = 3.0
FEWEST_CASES = 3
MOST_ASSOCIATIONS = 5
_RANK_STEPS = 20

# The kinds that have an onset, and the signals that would only repeat the finding itself.
SELF_EVIDENT = {
    "blank_frames": (), "frozen_frames": (), "corrupt_frames": (), "stale_reset": (),
    "shape_change": (), "non_finite": (), "latency_spike": ("cpu",), "stall": ("cpu",),
    "memory_spike": ("memory",), "gpu_error": (), "known_error": ("console",),
    "exception": ("console", "env_closed"), "crash": ("console",), "killed": (),
}  # fmt: skip
_SPOILS_EPISODES = ("blank_frames", "frozen_frames", "corrupt_frames", "non_finite", "stale_reset")


@dataclass(frozen=True)
class _Comparison:
    signal: Signal
    sets: list[Array]  # in each, the case's value and then its controls'
    unit: str  # "onset" or "episode"
    total: int  # cases in the finding, of which `sets` may be a part

    @property
    def cases(self) -> Array:
        return np.array([values[0] for values in self.sets])

    @property
    def controls(self) -> Array:
        return np.concatenate([values[1:] for values in self.sets])


def associate(data: RunData, finding: Finding) -> list[Association]:
    spans = spans_of(finding)
    spans = spans[spans["stream_id"].notna() & spans["start"].notna()]
    if finding.kind not in SELF_EVIDENT or spans.empty:
        return []
    onset_count = len(spans.drop_duplicates(["stream_id", "start"]))
    is_lone = onset_count < FEWEST_CASES or finding.kind == "known_error"
    comparisons = (
        [] if is_lone else _compare(data, matching.onsets(data, spans, False), "onset", onset_count)
    )
    if finding.kind in _SPOILS_EPISODES and not is_lone:
        count = len(spans.drop_duplicates(["stream_id", "episode"]))
        comparisons += _compare(data, matching.episodes(data, spans), "episode", count)
    own = {*SELF_EVIDENT[finding.kind], finding.evidence.get("place"), finding.evidence.get("call")}
    own |= {f"metric:{key}" for key in spans["key"].dropna().unique()}
    own |= {"gap"} if str(finding.evidence.get("place")).startswith("phase:") else set()
    comparisons = [one for one in comparisons if one.signal.name not in own]
    found = _significant(comparisons)
    # A fault that has stayed, in episode after episode, has only one onset.
    if max((len(one.sets) for one in comparisons), default=0) < FEWEST_CASES:
        lone = _compare(data, matching.onsets(data, spans.iloc[:1], True), "onset", onset_count)
        found = [one for one in map(_unusual, lone) if one is not None and one.signal not in own]
    return _without_repeats(found)


def _compare(data: RunData, matched: list[Matched], unit: str, total: int) -> list[_Comparison]:
    sets: dict[tuple[str, str], tuple[Signal, list[Array]]] = {}
    for stream in {one.stream for one in matched}:
        own = [one for one in matched if one.stream is stream]
        signals = signals_around(
            data, stream, _joined([(one.starts.min(), one.ends.max()) for one in own])
        )
        for one in own:
            for signal in signals if one.gap is None else [one.gap, *signals]:
                # Whole episodes differ in length, and so in all that can happen in them.
                if unit == "onset" or signal.sort == LEVEL:
                    values = signal.over(one.starts, one.ends)
                    if not np.isnan(values[0]) and (~np.isnan(values)).sum() > 1:
                        sets.setdefault((signal.name, signal.noun), (signal, []))[1].append(
                            values[~np.isnan(values)]
                        )
    comparisons = [
        _Comparison(signal, values, unit, total) for _, (signal, values) in sorted(sets.items())
    ]
    return [one for one in comparisons if any(np.ptp(values) for values in one.sets)]


def _joined(ranges: list[tuple[float, float]]) -> list[tuple[float, float]]:
    joined: list[tuple[float, float]] = []
    for start, end in sorted(ranges):
        if joined and start <= joined[-1][1]:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))
    return joined


def chance(sets: list[Array]) -> float:
    """Of cases ranking this high among their controls, or higher, if they were no different."""
    distribution, observed = np.ones(1), 0
    for values in sets:
        ordered = np.sort(values)
        ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right") - 1
        scores = np.round(ranks / (2 * len(values) - 2) * _RANK_STEPS).astype(int)
        distribution = np.convolve(distribution, np.bincount(scores) / len(scores))
        observed += int(scores[0])
    return float(distribution[observed:].sum())


def _significant(comparisons: list[_Comparison]) -> list[Association]:
    tests = [
        (one, sign)
        for one in comparisons
        for sign in ((1, -1) if one.signal.may_be_lower else (1,))
    ]
    found = []
    for comparison, sign in tests:
        # Waits that differ by less than matters count as equal.
        grain = comparison.signal.least_difference if comparison.signal.sort == LENGTH else 0
        sets = [sign * (np.ceil(values / grain) if grain else values) for values in comparison.sets]
        probability = chance(sets)
        if probability <= SIGNIFICANCE / len(tests):
            summary = (
                _level_sentence(comparison, sign)
                if comparison.signal.sort == LEVEL
                else _event_sentence(comparison)
            )
            if summary:
                found.append(
                    (comparison.unit != "episode", probability, _association(comparison, summary))
                )
    return [association for _, _, association in sorted(found, key=lambda one: one[:2])]


def _association(comparison: _Comparison, summary: str) -> Association:
    signal = comparison.signal
    return Association(
        signal.name,
        summary,
        signal.unit,
        tuple(comparison.cases.tolist()),
        tuple(comparison.controls.tolist()),
    )


def _how_many(count: int, comparison: _Comparison, noun: str) -> tuple[str, bool]:
    """As in "Each of the 10 onsets", and whether that is singular."""
    compared = len(comparison.sets)
    of = f"the {compared} {noun}s" + (" compared" if compared < comparison.total else "")
    return (f"each of {of}", True) if count == compared else (f"{count} of {of}", False)


def _event_sentence(comparison: _Comparison) -> str | None:
    signal, cases, controls = comparison.signal, comparison.cases, comparison.controls
    usual = float(np.median(signal.values))
    is_long = cases >= max(LONGER_FACTOR * usual, usual + signal.least_difference)
    is_long &= cases > np.quantile(controls, 1 - RARE_SHARE)
    if signal.sort == LENGTH and is_long.mean() >= LEAST_SHARE:
        chosen = is_long
        what = f"{signal.noun} of about {words.duration(np.median(cases[is_long]))} (usually {words.duration(usual)})"
    elif (cases > 0).mean() >= LEAST_SHARE and (controls > 0).mean() <= RARE_SHARE:
        chosen = cases > 0
        what = f"{signal.noun}, as {words.percent((controls > 0).mean())} of healthy steps do"
    else:
        return None
    subject, is_singular = _how_many(int(chosen.sum()), comparison, "onset")
    return f"{subject[0].upper()}{subject[1:]} {'follows' if is_singular else 'follow'} {what}."


def _level_sentence(comparison: _Comparison, sign: int) -> str | None:
    signal = comparison.signal
    differences = np.array(
        [sign * (values[0] - np.median(values[1:])) for values in comparison.sets]
    )
    noise = np.median(
        [np.median(np.abs(values[1:] - np.median(values[1:]))) for values in comparison.sets]
    )
    differs = differences > max(signal.least_difference, 1.5 * noise)
    if differs.mean() < LEAST_SHARE:
        return None
    noun = "affected episode" if comparison.unit == "episode" else "onset"
    subject, is_singular = _how_many(int(differs.sum()), comparison, noun)
    healthy = np.median([np.median(values[1:]) for values in comparison.sets])
    return (
        f"{subject[0].upper()}{subject[1:]} {'comes' if is_singular else 'come'} with a"
        f" {'high' if sign > 0 else 'low'} in {signal.noun}: about {_amount(np.median(comparison.cases[differs]), signal)},"
        f" against {_amount(healthy, signal)} in healthy {'episodes' if comparison.unit == 'episode' else 'steps'}."
    )


def _unusual(comparison: _Comparison) -> Association | None:
    signal, case, controls = comparison.signal, comparison.cases[0], comparison.controls
    subject = "The first onset" if comparison.total > 1 else "It"
    if len(controls) < FEWEST_LONE_CONTROLS or case <= controls.max():
        return None
    earlier = f"the {len(controls):,} healthy steps before"
    if signal.sort == COUNT:
        summary = (
            None
            if controls.any()
            else f"{subject} follows {signal.noun}, as none of {earlier} does."
        )
    elif signal.sort == LENGTH:
        is_long = case >= max(LONE_FACTOR * controls.max(), 10 * signal.least_difference)
        usual = (
            f"at most {words.duration(controls.max())} in {earlier}"
            if controls.any()
            else f"there is none in {earlier}"
        )
        summary = (
            f"{subject} follows {signal.noun} of {words.duration(case)} ({usual})."
            if is_long
            else None
        )
    else:
        # Against the whole range, since a level that drifts is always at its highest yet.
        is_far = case - controls.max() >= max(
            LONE_FACTOR * np.ptp(controls), 2 * signal.least_difference
        )
        is_far &= signal.name != "cpu"
        summary = (
            f"{subject} comes with a jump in {signal.noun}, from {_amount(np.median(controls), signal)} to {_amount(case, signal)}."
            if is_far
            else None
        )
    return None if summary is None else _association(comparison, summary)


def _amount(value: float, signal: Signal) -> str:
    return words.size(value) if signal.unit == "bytes" else f"{words.number(value)}{signal.unit}"


def _without_repeats(found: list[Association]) -> list[Association]:
    """One for each signal; and no gap where a phase says what fills it."""
    first_of_each: dict[str, Association] = {}
    for association in found:
        first_of_each.setdefault(association.signal, association)
    gap = first_of_each.get("gap")
    phases = [one for name, one in first_of_each.items() if name.startswith("phase:")]
    if gap and any(np.median(phase.affected) >= 0.5 * np.median(gap.affected) for phase in phases):
        del first_of_each["gap"]
    return list(first_of_each.values())[:MOST_ASSOCIATIONS]
