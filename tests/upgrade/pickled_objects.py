"""What the saved pickles need besides stepscope. They name this module and `Counter`."""

from types import ModuleType, SimpleNamespace


class Counter:
    """An env of no library, so that its pickle depends on no library's version."""

    def __init__(self, seen=None, nan_every=None):
        self.seen, self.nan_every, self.steps = seen, nan_every, 0

    def reset(self):
        return self.steps, {}

    def step(self, action):
        self.steps += 1
        is_nan = self.nan_every and self.steps % self.nan_every == 0
        return self.steps, float("nan") if is_nan else 1.0, False, False, {}


def stub_ray_modules():
    """As much of Ray as the hook uses in a worker. `tests/cluster` has the real one."""
    context = SimpleNamespace(worker=SimpleNamespace(mode="worker"))
    members = {
        "ray": {
            "WORKER_MODE": "worker",
            "is_initialized": lambda: True,
            "get_runtime_context": lambda: context,
        },
        "ray.rllib.algorithms.algorithm_config": {"AlgorithmConfig": object},
        "ray.rllib.callbacks.callbacks": {"RLlibCallback": object},
        "ray.rllib.utils": {"force_list": list},
    }
    modules = {name: ModuleType(name) for name in members}
    for name, module in modules.items():
        vars(module).update(members[name])
    return modules
