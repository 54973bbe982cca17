"""Ways to call these two libraries that their scripts do not show."""

import json

import pytest

import stepscope
from support import cli_in_process, faults

COMPILED = """
import gymnax, jax, stepscope
from gymnax.wrappers import FlattenObservationWrapper

env, params = gymnax.make("Pendulum-v1")
env = stepscope.watch(FlattenObservationWrapper(env))
keys = jax.random.split(jax.random.key(0), (2, 3))
_, states = jax.vmap(jax.vmap(env.reset))(keys)
torques = jax.numpy.arange(6.0).reshape(3, 2, 1) / 3
rewards = jax.vmap(jax.vmap(env.step), (0, 0, 1))(keys, states, torques)[2]
print("REWARDS", rewards.ravel().tolist())
_, state = jax.jit(env.reset)(keys[0, 0])
jax.jit(env.step)(keys[0, 0], state, 0.0)
jax.grad(lambda torque: env.step(keys[0, 0], state, torque)[2])(0.5)
"""

ADAPTED = """
import gymnax, numpy
from gymnax.wrappers import GymnaxToVectorGymWrapper

envs = GymnaxToVectorGymWrapper(gymnax.make("CartPole-v1")[0], 2)
envs.reset(seed=0)
for _ in range(30):
    envs.step(numpy.zeros(2, int))
"""

COPIED = """
import pickle, torch, stepscope
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, PendulumEnv, StepCounter, UnsqueezeTransform

env = GymEnv("CartPole-v1")
env.set_seed(0)
for _ in Collector(env, None, frames_per_batch=20, total_frames=40, max_frames_per_traj=5):
    pass
env = pickle.loads(pickle.dumps(stepscope.watch(PendulumEnv(), "copy")))
env.rollout(7, tensordict=env.gen_params(batch_size=[2, 3]))
env = GymEnv("Acrobot-v1").append_transform(StepCounter())
env.rollout(3)
env.append_transform(UnsqueezeTransform(-1, in_keys=["observation"]))
env.rollout(4)
GymEnv("MountainCar-v0", auto_reset=True, max_episode_steps=2).rollout(5)
"""


@pytest.mark.parametrize("launcher", [False, True], ids=["alone", "launched"])
def test_nested_vmaps_are_recorded_and_compiled_calls_are_said_not_to_be(
    launcher, run_in, tmp_path
):
    (script := tmp_path / "compiled.py").write_text(COMPILED)
    done = run_in("main", script, launcher=launcher)
    assert done.returncode == 0, done.stdout
    rewards = json.loads(done.stdout.partition("REWARDS")[2].splitlines()[0])
    run = stepscope.open_run()
    recorded = run.steps().query("step > 0").set_index("stream")["reward"].to_dict()
    assert recorded == pytest.approx({f"Pendulum/{n}": one for n, one in enumerate(rewards)})
    (sentence,) = json.loads(cli_in_process("diagnose", run.id, "--json").stdout)["unchecked"]
    assert "Pendulum ran inside code that JAX compiled" in sentence


def test_compiled_calls_inside_a_gymnasium_env_are_no_blind_spot(run_in, tmp_path):
    (script := tmp_path / "adapted.py").write_text(ADAPTED)
    done = run_in("main", script)
    assert done.returncode == 0, done.stdout
    run = stepscope.open_run()
    steps = run.steps().groupby("stream")["transitions"].sum().to_dict()
    assert steps == {"CartPole/0": 30, "CartPole/1": 30}
    assert json.loads(cli_in_process("diagnose", run.id, "--json").stdout)["unchecked"] == []


def test_layers_copies_grids_and_late_transforms_count_once_with_no_warning(run_in, tmp_path):
    (script := tmp_path / "copied.py").write_text(COPIED)
    done = run_in("main", script)
    assert done.returncode == 0, done.stdout
    run = stepscope.open_run()
    steps = run.steps().groupby("stream")["transitions"].sum().to_dict()
    singles = {"CartPole-v1": 40, "Acrobot-v1/0": 3, "Acrobot-v1/1": 4, "MountainCar-v0": 2}
    assert steps == {**singles, **{f"copy/{n}": 7 for n in range(6)}}
    assert [one.summary for one in faults(run) if one.kind != "cpu_contention"] == []
