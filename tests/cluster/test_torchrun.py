import os
import re
import sys

import stepscope
from support import ROOT, faults


def test_the_torchrun_recipe_names_each_rank(programs, isolated):
    page = (ROOT / "docs" / "clusters.md").read_text()
    (recipe,) = [code for code in re.findall(r"```sh\n(.*?)```", page, re.S) if "torchrun" in code]
    programs.write(
        """
        import os, stepscope
        from support import SceneEnv, play

        rank = int(os.environ["RANK"])
        play(stepscope.watch(SceneEnv(), "train"), 1 + rank, seed=rank)
        """
    )
    variables = {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath]),
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    job = programs.command([*isolated, "sh", "-c", recipe], env=variables)
    errors = job.communicate(timeout=120)[1]
    assert job.returncode == 0, errors
    run = stepscope.open_run("ppo-7")
    assert run.steps().groupby("stream").transitions.sum().to_dict() == {
        "train/0": 20,
        "train/1": 40,
    }
    assert {"rank 0", "rank 1"} <= set(run.processes().name)
    assert run.status == "finished"
    assert [finding for finding in faults(run) if finding.kind != "cpu_contention"] == []
