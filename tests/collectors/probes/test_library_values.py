"""Scalars and config that come from other libraries. tests/stacks has the real ones."""

import math
from types import SimpleNamespace

import stepscope
from stepscope.integrations import loggers, sb3_config
from stepscope.probes import signals
from stepscope.probes.process import session


def logged():
    stepscope.finish()
    metrics = stepscope.open_run().metrics()
    return {name: rows.value.fillna(-1).tolist() for name, rows in metrics.groupby("name")}


def test_a_value_that_several_loggers_pass_on_is_recorded_once():
    stepscope.start()
    for value in (1, 1, math.nan, 2):
        signals.log_from("tensorboard", {"loss": value})
        signals.log_from("sb3", {"loss": value})
        stepscope.log(loss=value)
    signals.log_from("wandb", {"loss": 3})
    assert logged() == {"loss": [1, 1, -1, 2, 3]}


class OnDevice:
    is_cuda = True

    def __float__(self):
        raise AssertionError("This would wait for the GPU.")


def test_a_value_on_a_gpu_is_taken_from_the_writers_own_copy():
    tensor = SimpleNamespace(float_val=[], double_val=[])
    summary = SimpleNamespace(value=[SimpleNamespace(simple_value=0.25, tensor=tensor)])

    class SummaryWriter:
        def add_scalar(self, tag, scalar_value, global_step=None):
            module.scalar(tag, scalar_value)

        def add_scalars(self, main_tag, tag_scalar_dict):
            for value in tag_scalar_dict.values():
                module.scalar(main_tag, value)

    module = SimpleNamespace(SummaryWriter=SummaryWriter, scalar=lambda *_: summary)
    stepscope.start()
    loggers.patch_summary_writer(module)
    SummaryWriter().add_scalars("q", {"host": 2, "device": OnDevice()})
    SummaryWriter().add_scalar("ray/tune/loss", 1, global_step=3)
    assert logged() == {"q/host": [2], "q/device": [0.25]}


def test_a_folder_of_logs_that_imports_as_wandb_is_left_alone():
    folder = SimpleNamespace()
    loggers.patch_wandb(folder)
    assert vars(folder) == {}


def test_the_programs_own_config_wins_and_a_library_can_change_its_part():
    session.ensure_run()
    session.add_config("wandb", {"seed": 1, "lr": 0.1, "dropped": 0})
    stepscope.start(config={"seed": 2})
    session.add_config("sb3", {"lr": 0.5, "noise": object()})
    session.add_config("wandb", {"seed": 1, "lr": 0.2, "hf_token": "abc"})
    stepscope.finish()
    config = {"seed": 2, "lr": 0.2, "hf_token": "<hidden>", "noise": "<object object>"}
    assert stepscope.open_run().manifest["config"] == config


def test_a_models_config_is_its_arguments_and_no_schedule_is_called():
    class Base:
        def __init__(self, env, learning_rate):
            self.env, self.learning_rate, self.num_timesteps = env, learning_rate, 5

    class Model(Base):
        def __init__(self, gamma, **options):
            super().__init__(**options)
            self.gamma = gamma

    start = 0.1
    config = sb3_config.config_of(Model(0.9, env=None, learning_rate=lambda left: start / 0))
    assert (config["algorithm"], config["gamma"]) == ("Model", 0.9)
    assert config["learning_rate"]["start"] == 0.1
    assert not {"env", "num_timesteps"} & set(config)
