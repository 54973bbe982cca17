"""The recorder leaves a small disk to the program, and says what it gave up."""

import shutil

import pytest

import stepscope
from stepscope.store import room
from support import SceneEnv, of_kind, play
from support.faulty_programs import ended_run
from support.unharmed import Job, small_disk, write

# Its actions, frames and rows would each fill the disk. The store is copied out of the namespace.
GREEDY = """
    import numpy as np, shutil
    from support import SceneEnv
    env = SceneEnv(50, lambda frame, episode, step: frame * (step % 25 < 20), size=128)
    env.action_space = gym.spaces.Box(-1, 1, (500,))
    train(make(env), 6000)
    train(make(), 150_000)
    print("a line of the log\\n" * 100_000, file=sys.stderr)
    try:
        with open("../disk/checkpoint", "wb") as file:
            file.write(bytes({megabytes} * 1_000_000))
        print("saved")
    finally:
        shutil.copytree("../disk/store", "../copy", ignore=shutil.ignore_patterns(".*"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["launcher", "watch"])
def test_the_checkpoint_fits_beside_the_store(programs, mount_namespaces, way):
    disk = programs.folder / "disk"
    options = {"prefix": small_disk(disk, "size=16m"), "env": {"STEPSCOPE_DIR": f"{disk}/store"}}
    outcome = Job(programs, write(programs, GREEDY.format(megabytes=13)), way, **options).outcome()
    assert (outcome.code, outcome.stdout) == (0, "saved\n")
    assert outcome.stderr.count("StepscopeWarning") == 1
    run = stepscope.open_run(store=programs.folder / "copy")
    said = [sentence for sentence in run.unchecked if "to the program" in sentence]
    for sentence, what in zip(said, ("actions", "kept frames", "steps"), strict=False):
        assert f", {what} " in sentence
    assert len(said) >= 3 and of_kind(run, "blank_frames")


def test_actions_go_first_and_steps_go_on(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=3 * room.GIGABYTE)
    env = stepscope.watch(SceneEnv(length=500, size=8))
    play(env, 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setattr(room, "store_bytes", lambda store: room.GIGABYTE)
    with pytest.warns(stepscope.StepscopeWarning, match="the disk's last 3 GB") as warnings:
        play(env, 20)
    stepscope.finish()
    run = stepscope.open_run()
    assert (len(warnings), run.episodes()["length"].sum(), run.problems) == (1, 11_000, [])
    assert [sentence for sentence in run.unchecked if "actions were not recorded" in sentence]
    assert 1000 <= len(run.actions().dropna()) < 11_000
    assert run.replay(0, make_env=lambda: SceneEnv(length=500, size=8)).verdict == "identical"
    assert "given up" in run.replay(21, make_env=SceneEnv).summary


def test_a_small_store_on_a_disk_that_others_have_filled_is_recorded_whole(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=room.GIGABYTE // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    play(stepscope.watch(SceneEnv(length=500)), 10)
    stepscope.finish()
    assert len(stepscope.open_run().actions()) == 5000


def test_a_finding_about_a_full_disk_says_what_the_store_takes(programs):
    job = Job(
        programs, write(programs, "train(make()); open('/dev/full', 'wb', 0).write(b'x')"), "watch"
    )
    job.outcome()
    (finding,) = of_kind(ended_run(job.store), "exception")
    assert "A disk or a quota is full. The store takes " in finding.summary
