# /// stack
# title = "Ray Tune, a run for each trial"
# environment = "main"
# library = "ray"
# fault = "exception"
# ///
"""Three trials of a function in one reused actor. With `--fault`, the last raises mid-episode."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import ray
from ray import tune

FAULT = {"episode": 2, "first_step": 5}


def objective(config):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    env.action_space.seed(config["seed"])
    for episode in range(100):
        env.reset(seed=100 * config["seed"] + episode)
        is_over, step = False, 0
        while not is_over:
            *_, terminated, truncated, info = env.step(env.action_space.sample())
            is_over, step = terminated or truncated, step + 1
            if config["seed"] == config["faulty"] and (episode, step) == tuple(FAULT.values()):
                raise FloatingPointError("The policy has diverged")
        tune.report({"score": float(info["episode"]["r"]), "length": int(info["episode"]["l"])})


is_faulty = "--fault" in sys.argv
ray.init(num_cpus=1, include_dashboard=False)
results = tune.Tuner(
    objective,
    param_space={"seed": tune.grid_search([0, 1, 2]), "faulty": 2 if is_faulty else None},
    tune_config=tune.TuneConfig(reuse_actors=True),
    run_config=tune.RunConfig(
        stop={"training_iteration": 4}, storage_path=str(Path.cwd() / "results"), verbose=0
    ),
).fit()
ray.shutdown()
tables = [result.metrics_dataframe for result in results]
figures = {
    "runs": len(results),
    "steps": sum(int(table["length"].sum()) for table in tables),
    "returns": [score for table in tables for score in table["score"]],
}
print("STACK", json.dumps(FAULT if is_faulty else figures))
