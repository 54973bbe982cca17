import gymnasium as gym
import numpy as np
import pytest

import stepscope
from support import SceneEnv, scene
from support.recording import Script, drive, record

BLANK = range(30, 36)
LAYOUTS = {
    "hwc": lambda frame: frame,
    "chw": lambda frame: frame.transpose(2, 0, 1).copy(),
    "grey": lambda frame: frame[..., 0].copy(),
    "grey_channel": lambda frame: frame[..., :1].copy(),
    "rgba": lambda frame: np.dstack([frame, np.full_like(frame[..., 0], 255)]),
    "float": lambda frame: frame / np.float32(255),
    "half": lambda frame: (frame / 127.5 - 1).astype(np.float16),
    "depth": lambda frame: frame[..., 0] * np.float32(0.02),
    "depth_mm": lambda frame: frame[..., 0].astype(np.uint16) * 20,
    "flipped": lambda frame: frame[::-1],
    "transposed": lambda frame: frame.transpose(2, 0, 1),
    "fortran": np.asfortranarray,
}


def picture(call):
    return scene(call) * (call not in BLANK)


def blank_steps(run, key, stream="env"):
    query = "SELECT step FROM frames WHERE key = ? AND stream = ? AND blank ORDER BY step"
    return run.sql(query, [key, stream])["step"].tolist()


def assert_onset_is_kept(run, expected, **image):
    for step in (BLANK[0] - 1, BLANK[0], BLANK[-1] + 1):
        np.testing.assert_array_equal(run.frame(0, step, **image), expected(step))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blank_frames_are_flagged_and_both_sides_kept(layout):
    def observe(call):
        return LAYOUTS[layout](picture(call))

    run = record(Script(observe), 50)
    assert blank_steps(run, "observation") == list(BLANK)
    assert_onset_is_kept(run, observe)


def test_cameras_are_found_inside_dicts_and_tuples():
    def observe(call):
        return {"arm": (np.ones(7), picture(call)), "top": {"rgb": scene(call)}, "table": np.eye(4)}

    run = record(Script(observe), 50)
    assert sorted(run.sql("SELECT DISTINCT key FROM frames")["key"]) == ["arm/1", "top/rgb"]
    assert (blank_steps(run, "arm/1"), blank_steps(run, "top/rgb")) == (list(BLANK), [])
    assert_onset_is_kept(run, picture, key="arm/1")
    with pytest.raises(stepscope.StepscopeError, match="key='arm/1'"):
        run.frame(0, 30)


@pytest.mark.parametrize(
    "stack",
    [
        np.stack,
        np.dstack,
        lambda frames: np.stack([frame[..., 0] for frame in frames]),
        lambda frames: np.dstack([frame[..., 0] for frame in frames]),
    ],
)
def test_a_fault_is_seen_as_it_enters_a_stack(stack):
    env = Script(lambda call: stack([picture(call - age) for age in (3, 2, 1, 0)]))
    env.calls = 2
    assert blank_steps(record(env, 50), "observation") == [step - 3 for step in BLANK]


@pytest.mark.parametrize("as_view", [False, True])
def test_frames_from_a_reused_buffer_are_kept_as_they_were(as_view):
    buffer = scene(0)

    def observe(call):
        buffer[:] = picture(call)
        return buffer[:] if as_view else buffer

    assert_onset_is_kept(record(Script(observe), 50), picture)


def test_a_frozen_frame_is_counted_and_kept():
    run = record(Script(lambda call: scene(min(call, 20))), 60)
    assert run.sql("FROM frames ORDER BY step")["repeats"].tolist() == [0] * 20 + list(range(41))
    assert (run.frame(0, 19) == scene(19)).all() and (run.frame(0, 55) == scene(20)).all()
    assert run.frame(0, 61) is None and run.frame(1, 0) is None


def test_only_the_first_envs_of_a_vector_env_have_their_frames_checked():
    def tamper(frame, episode, step):
        return frame * (step not in BLANK)

    vector = gym.vector.SyncVectorEnv([lambda: SceneEnv(99, tamper)] * 3, copy=False)
    env = stepscope.watch(vector, "env", frame_envs=2)
    env.reset(seed=0)
    seen = [env.step([0] * 3)[0][1].copy() for _ in range(40)]
    run = stepscope.open_run()
    assert [blank_steps(run, "observation", f"env/{n}") for n in range(3)] == [list(BLANK)] * 2 + [
        []
    ]
    assert_onset_is_kept(run, lambda step: seen[step - 1], stream="env/1")
    assert run.steps()["frame_hash"].notna().all()


@pytest.mark.parametrize("megabytes", [0, 0.1])
def test_kept_frames_stay_within_their_budget(megabytes, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_EVIDENCE_MB", str(megabytes))
    run = record(Script(lambda call: scene(call) * (call % 10 != 9)), 400)
    used = sum(path.stat().st_size for path in run.path.glob("hosts/*/evidence/*"))
    assert megabytes / 2 <= used / 1e6 <= megabytes
    assert len(blank_steps(run, "observation")) == 40


def test_the_programs_own_renders_are_timed_and_checked_and_none_is_added():
    inner, renders = Script(lambda call: np.full(3, call)), []
    inner.render = lambda: renders.append(0) or picture(inner.calls)[::-1]
    env = stepscope.watch(inner, "env")
    drive(env, 10)
    for _ in range(40):
        env.step(0)
        env.render()
    run = stepscope.open_run()
    assert run.sql("FROM renders ORDER BY time")["step"].tolist() == list(range(11, 51))
    assert len(renders) == 40 and len(run.steps()) == 51
    assert blank_steps(run, "render") == list(BLANK)
    assert_onset_is_kept(run, lambda step: picture(step)[::-1])


@pytest.mark.parametrize("rendered", [None, "text", []])
def test_a_render_without_a_picture_is_only_timed(rendered):
    inner = Script(int)
    inner.render = lambda: rendered
    assert stepscope.watch(inner).render() is rendered
    run = stepscope.open_run()
    assert len(run.sql("FROM renders")) == 1 and run.sql("FROM frames").empty


def test_a_healthy_atari_game_has_no_blank_frame():
    run = record(gym.make("ale_py:ALE/Pong-v5"), 200)
    frames = run.sql("FROM frames ORDER BY step")
    assert frames["frame_hash"].equals(run.steps()["frame_hash"]) and not frames["blank"].any()
