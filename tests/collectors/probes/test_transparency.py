import copy
import gc
import pickle
import weakref

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import stepscope
from support import SceneEnv
from support.recording import Script, Walk, drive, stream_names


def test_attributes_are_the_envs_own():
    inner = Walk()
    env = stepscope.watch(inner)
    assert env.longest == 6
    env.longest, env.fresh = 9, "new"
    assert (inner.longest, inner.fresh, env.longest, env.fresh) == (9, "new", 9, "new")
    del env.fresh
    assert not hasattr(env, "fresh") and not hasattr(inner, "fresh")
    assert (vars(env), dir(env), repr(env), str(env)) == (
        vars(inner),
        dir(inner),
        repr(inner),
        str(inner),
    )
    assert env == inner and hash(env) == hash(inner) and env.unwrapped is inner


def test_it_is_an_instance_of_what_the_env_is():
    env = stepscope.watch(gym.make("CartPole-v1"))
    assert isinstance(env, gym.wrappers.TimeLimit)
    assert not callable(env) and not hasattr(env, "step_async")
    assert gym.wrappers.RecordEpisodeStatistics(env).spec.id == "CartPole-v1"
    assert env.spec == gym.make("CartPole-v1").spec
    assert gym.make(env.spec).reset(seed=0)[0].tolist() == env.reset(seed=0)[0].tolist()


def test_a_vector_env_keeps_its_own_methods():
    env = stepscope.watch(gym.vector.SyncVectorEnv([Walk] * 2))
    env.set_attr("longest", [3, 4])
    assert isinstance(env, gym.vector.VectorEnv)
    assert env.get_attr("longest") == (3, 4) and len(env.envs) == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", [SceneEnv, lambda: gym.make("CartPole-v1").unwrapped])
def test_check_env_passes(make):
    check_env(stepscope.watch(make(), "checked"), skip_render_check=True)
    assert stream_names(stepscope.open_run()) == ["checked"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_from_the_same_state_in_a_stream_of_its_own(clone):
    env = stepscope.watch(gym.make("CartPole-v1"), "pole")
    env.reset(seed=0)
    env.step(0)
    twin = clone(env)
    assert twin.step(1)[0].tolist() == env.step(1)[0].tolist()
    assert stream_names(stepscope.open_run()) == ["pole/0", "pole/1"]


def test_with_gives_the_watched_env_and_closes_it():
    with stepscope.watch(Walk(), "walk") as env:
        drive(env, 5)
    env.close()
    run = stepscope.open_run()
    assert run.steps()["transitions"].sum() == 5
    assert run.events().query("kind == 'env_closed'")["text"].tolist() == ["walk"]


@pytest.mark.parametrize("make", [Walk, SceneEnv])
def test_the_env_is_freed_without_a_collection(make):
    inner = make()
    env, alive = stepscope.watch(inner), weakref.ref(inner)
    drive(env, 30)
    gc.disable()
    try:
        del env, inner
        assert alive() is None
    finally:
        gc.enable()


def test_results_are_the_very_objects_that_the_env_gave():
    result = np.zeros(3), 1.0, False, False, {}
    inner = Script(lambda call: np.zeros(3))
    inner.step = lambda action: result
    env = stepscope.watch(inner)
    assert all(env.step(0) is result for _ in range(20))


@pytest.mark.parametrize("at", [2, 20])
def test_an_exception_passes_through_and_recording_goes_on(at):
    error = KeyError("the env's own")

    def observe(call):
        if call == at:
            raise error
        return np.full(3, call)

    env = stepscope.watch(Script(observe))
    with pytest.raises(KeyError) as caught:
        drive(env, 30)
    assert caught.value is error
    drive(env, 10)
    assert stepscope.open_run().episodes()["length"].tolist() == [at - 1, 10]


def test_a_patched_step_is_used_and_can_be_put_back():
    env = stepscope.watch(Walk(longest=1000))
    env.reset(seed=0)
    original = env.step
    env.step = lambda action: original(1)
    assert env.step(0)[1] == 1.5
    del env.step
    assert env.step(action=0)[1] == 0.5
    assert stepscope.open_run().episodes()["length"].tolist() == [2]


def test_disabled_it_returns_the_env_and_writes_nothing(programs, store):
    source = """
        import stepscope
        from support import SceneEnv
        env = SceneEnv()
        with stepscope.start(), stepscope.phase("update"):
            assert stepscope.watch(env) is env
            stepscope.log(loss=1)
            stepscope.mark("here")
            stream = stepscope.stream("by hand")
            with stream.timed():
                pass
            stream.step(0, 1.0)
    """
    done = programs.run(source, env={"STEPSCOPE_DISABLE": "1"})
    assert (done.returncode, done.stderr, store.exists()) == (0, "", False)
