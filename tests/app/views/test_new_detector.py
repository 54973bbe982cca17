"""The detector of CONTRIBUTING.md, added as it says there, shows everywhere."""

import re
import shutil

import gymnasium as gym
import pytest
from playwright.sync_api import expect

import stepscope
from support import ROOT, STEPSCOPE, SceneEnv, cli, free_port, play, wait_for
from support.browsing import finding, wait_until_listening

SENTENCE = "The return is implausibly large in 1 of 4 episodes, at episode 2, step 0."


@pytest.fixture
def extended_app(tmp_path, monkeypatch):
    page = (ROOT / "CONTRIBUTING.md").read_text()
    file, code = re.search(r"`(app/\S+)`:\n\n```python\n(.*?)```", page, re.S).groups()
    index, line = re.search(r"`(app/\S+)`:\n\n```text\n(.*?)```", page, re.S).groups()
    shutil.copytree(ROOT / "app", tmp_path / "app")
    (tmp_path / file).write_text(code)
    listing = (tmp_path / index).read_text()
    (tmp_path / index).write_text(listing.replace("_FILES = (\n", f"_FILES = (\n{line}"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "app"))


@pytest.mark.slow
def test_one_file_and_one_line(extended_app, programs, visit, tmp_path):
    scene = SceneEnv()
    env = gym.wrappers.TransformReward(scene, lambda reward: 1e6 if scene.episode == 2 else reward)
    with stepscope.start():
        play(stepscope.watch(env), 4)

    assert f"WARNING  huge_return\n  {SENTENCE}" in cli("diagnose").stdout
    assert "huge_return" not in cli("diagnose", "--set", "huge_return.max_return=1e9").stdout

    assert cli("report", "-o", tmp_path / "report.html").returncode == 0
    report = visit((tmp_path / "report.html").as_uri())
    expect(report.locator(".finding", has_text="Huge return")).to_contain_text(SENTENCE)

    port = free_port()
    server = programs.command([*STEPSCOPE, "serve", "--no-browser", "--port", port])
    wait_until_listening(server, port)
    page = visit(f"http://127.0.0.1:{port}/")
    expect(finding(page, "Huge return")).to_contain_text(SENTENCE)
    expect(page.locator(".legend", has_text="Healthy")).to_contain_text("Huge return")
    cells = """() => [...Bokeh.documents[0].all_models]
        .flatMap((model) => model.data?.image ?? []).flatMap((image) => [...image])"""
    is_painted = [value > 0 for value in wait_for(lambda: page.evaluate(cells))]
    assert is_painted == [episode == 2 for episode in range(4) for step in range(21)]
