"""What the timeline's lanes hold, read without a browser."""

import gymnasium as gym
import numpy as np
import pytest

import stepscope
from stepscope_app.data.run_data import RunData
from stepscope_app.views import notebook
from stepscope_app.views.base.selection import Selection
from stepscope_app.views.timeline.timeline import Timeline
from support import SceneEnv, nvml_stub, play, wait_for
from support.scripted import Env, Script, train
from support.synthetic import SLOW_STEP_SECONDS, SyntheticRun


def lane(timeline, name):
    return next(one.drawing for one in timeline.stack.bands if type(one.lane).__name__ == name)


def values(marks, field):
    return np.hstack([getattr(mark, field) for mark in marks])


def timeline_of(path):
    selection = Selection(RunData(path))
    selection.refresh()
    return selection, Timeline(selection)


@pytest.mark.slow_except("step")
@pytest.mark.parametrize("axis", ["time", "step", "episode"])
def test_one_slow_step_is_drawn_at_every_zoom(store, axis):
    run = SyntheticRun(store, "long").add(400_000, slow_step=234_567).finish()
    selection, timeline = timeline_of(run.path)
    selection.change(axis=axis)
    moment = stepscope.open_run().sql("select time from steps order by duration desc").iloc[0, 0]
    for width in (None, 6.0, 1.0, 0.01):
        selection.change(window=width and (moment - width, moment + width))
        dots = lane(timeline, "LatencyLane").dots
        peaks = values(dots, "ys")
        assert peaks.max() == pytest.approx(SLOW_STEP_SECONDS)
        assert len(peaks) < 3000
    if axis == "step":
        assert values(dots, "xs")[peaks.argmax()] == pytest.approx(234_567, abs=2)


def test_a_phase_has_one_colour_in_all_lanes(store):
    script = Script(store)
    env = Env(script)
    for _ in range(5):
        with script.inside("collect"):
            train(script, 1, 20, env)
        script.phase("update", 0.3)
    _, timeline = timeline_of(script.finish())
    peaks = lane(timeline, "LatencyLane").dots
    colours = {dots.texts[0].partition(":")[0]: dots.colour for dots in peaks}
    assert colours["update"] != colours["collect"]
    shown = {colours[name] for name in ("step", "reset", "update", "gap")}
    assert {
        one.colour for one in lane(timeline, "TimeSplitLane").boxes if len(one.sides["left"])
    } == shown


def test_troubled_streams_come_first_and_the_rest_fold():
    def make(index):
        return SceneEnv(tamper=lambda frame, episode, step: frame * (index != 37 or episode != 1))

    with stepscope.start() as recording:
        envs = stepscope.watch(
            gym.vector.SyncVectorEnv([lambda i=i: make(i) for i in range(40)]), "train"
        )
        envs.reset(seed=0)
        for _ in range(65):
            envs.step(np.zeros(40, int))
    _, timeline = timeline_of(recording.path)
    labels = list(lane(timeline, "EpisodesLane").scale.ticks.values())
    assert labels == ["train/37", *(f"train/{index}" for index in range(6)), "33 others"]


@pytest.mark.slow_except("live")
@pytest.mark.parametrize("kind", ["empty", "manual", "batch", "live"])
def test_every_view_draws_every_sort_of_run(kind):
    stepscope.start()
    if kind == "manual":
        stream = stepscope.stream("loop")
        stream.reset()
        stream.step(object())
    elif kind == "batch":
        envs = stepscope.watch(gym.make_vec("CartPole-v1", num_envs=300))
        envs.reset(seed=0)
        for _ in range(30):
            envs.step(np.zeros(300, int))
    elif kind == "live":
        play(stepscope.watch(SceneEnv()), 2)
    if kind != "live":
        stepscope.finish()
    run = stepscope.open_run()
    for name in notebook.VIEWS:
        assert run.view(name).get_root().references()
    assert run.name in run._repr_html_()
    with pytest.raises(stepscope.StepscopeError, match="Choose from: dashboard"):
        run.view("nonsense")


@pytest.mark.slow
def test_the_gpu_lane_shows_each_gpu_and_its_throttling(programs, compiler, tmp_path):
    driver = nvml_stub.build(compiler, tmp_path)
    source = "import stepscope; stepscope.start(); print(flush=True); input()"
    trainer = programs.start(
        source, env={**driver, "NVML_STUB_GPUS": "2", "NVML_STUB_THROTTLE": "64"}
    )
    trainer.stdout.readline()
    run = stepscope.open_run()
    wait_for(lambda: len(run.gpus()) >= 8)
    trainer.communicate("\n")
    _, timeline = timeline_of(run.path)
    gpus = lane(timeline, "GpuLane")
    assert set(values(gpus.lines, "name")) == {"GPU 0", "GPU 1"}
    assert 25.0 in values(gpus.lines, "ys")  # a quarter of the memory
    assert sum(len(boxes.sides["left"]) for boxes in gpus.boxes) == 2
