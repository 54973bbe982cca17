"""Counters that begin again, and healthy changes of pace beside the faults that they resemble."""

import random
import re

import pytest

from support import faults
from support.importing import START, counts, import_one, monitor, sb3_rows, table, write


def load(tmp_path, text):
    return import_one(write(tmp_path / "log.csv", text))


def on_policy(*calls):
    return [
        {"time/iterations": n, "time/total_timesteps": steps, "time/time_elapsed": n}
        for call in calls
        for n, steps in enumerate(call, 1)
    ]


def off_policy(*calls):
    return [
        {"time/episodes": 4 * n, "time/total_timesteps": steps, "time/time_elapsed": steps // 50}
        for call in calls
        for n, steps in enumerate(call, 1)
    ]


RESTARTS = {
    "afresh": (on_policy([100, 200, 300], [100, 200]), 500, None),
    "with more envs": (on_policy([100, 200, 300, 400, 500], [400, 800]), 1300, None),
    "above the last count": (on_policy([100, 200], [800, 1600]), 1800, None),
    "one iteration each": (on_policy([100], [100], [100]), 300, None),
    "counting on": (on_policy([100, 200, 300], [400, 500]), 500, None),
    "from a checkpoint": (on_policy(range(100, 1000, 100), [600, 700]), 1100, None),
    "longer episodes": (off_policy([50, 120, 900], [800, 1700]), 2600, 20),
    "far longer episodes": (off_policy([50, 120, 200], [2000]), 2200, 16),
}


@pytest.mark.parametrize("case", RESTARTS)
def test_a_restart_loses_no_steps(tmp_path, case):
    rows, *expected = RESTARTS[case]
    assert counts(load(tmp_path, table(rows))) == (len(rows), *expected)


def evaluated(seconds, before):
    rows = []
    for row in sb3_rows(seconds):
        if row["time/iterations"] in before:
            rows.append(
                {"time/total_timesteps": row["time/total_timesteps"] - 9, "eval/mean_reward": 1}
            )
        rows.append(row)
    return table(rows)


def paced(usual, count, others):
    return [others.get(n, usual) for n in range(1, count + 1)]


def growing(seconds_a_step):
    lengths = [min(400, 10 * 1.2**n) for n in range(30)]
    rows = [
        {"training_iteration": n, "episodes_total": 8 * n, "episode_len_mean": length}
        | {"time_this_iter_s": 8 * length * seconds_a_step(n)}
        for n, length in enumerate(lengths, 1)
    ]
    return table(rows)


def episodes(seconds, learns=False):
    noise, lines, elapsed = random.Random(0), [f'#{{"t_start": {START}}}', "r,l,t"], 0
    for number, took in enumerate(seconds):
        elapsed += took
        lines.append(f"{noise.random() + learns * number:.3f},100,{elapsed:.3f}")
    return "\n".join(lines) + "\n"


PACES = {
    "one evaluation": (evaluated(paced(3, 20, {9: 200}), {9}), None),
    "longer evaluations": (evaluated(paced(3, 30, {9: 12, 21: 300}), {9, 21}), None),
    "a stall beside": (evaluated(paced(3, 30, {9: 60, 15: 70}), {9}), "stall.*Iteration 15 "),
    "a stall within": (evaluated(paced(3, 30, {9: 60, 21: 4000}), {9, 21}), "stall.*Iteration 21 "),
    "always evaluated": (evaluated(paced(3, 30, {9: 60}), range(31)), "stall.*Iteration 9 "),
    "episodes grow": (growing(lambda n: 0.01), None),
    "and steps slow down": (growing(lambda n: 0.01 + 0.04 * (n > 22)), "slowdown.*5 times"),
    "warm-up": (episodes([0.05] * 37 + [1.5] * 60), None),
    "warm-up, then compiling": (episodes([0.05] * 37 + [90] + [1.5] * 60), None),
    "warm-up, then slower": (episodes([0.05] * 37 + [n / 10 for n in range(10, 90)]), "slowdown"),
    "a jump after learning": (episodes([0.05] * 37 + [1.5] * 60, learns=True), "slowdown.*30 t"),
    "a late jump": (episodes([1] * 70 + [5] * 30), "slowdown.*episode 70"),
}


@pytest.mark.parametrize("case", PACES)
def test_a_change_of_pace_is_a_fault_only_without_a_reason(tmp_path, case):
    content, expected = PACES[case]
    found = faults(load(tmp_path, content))
    assert len(found) == (expected is not None), found
    assert expected is None or re.search(expected, repr(found[0]))


def test_an_evaluation_is_no_iteration(tmp_path):
    assert counts(load(tmp_path, evaluated([2] * 6, {3, 5}))) == (6, 6 * 2048, None)


@pytest.mark.parametrize("first", ["#0.75", "# 0.75", "####", "#WERT!", "#N/A"])
def test_a_row_that_begins_with_a_hash_is_named(tmp_path, first):
    run = load(tmp_path, monitor([1] * 6).replace("\n0.75", f"\n# paused, at 3\n{first}"))
    assert counts(run)[2] == 5 and "Skipped 1 row of log.csv: line 7" in run.problems[0]


def test_a_hash_may_begin_a_label_or_the_header(tmp_path):
    rows = [{"# trial": f"#{n}", **row} for n, row in enumerate(sb3_rows([2] * 3))]
    for text in (table(rows), "# " + table(sb3_rows([2] * 3))):
        run = load(tmp_path, text)
        assert counts(run) == (3, 6144, None) and run.problems == []
