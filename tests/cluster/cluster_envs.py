"""Envs that Ray's workers import."""

import os
import signal
from pathlib import Path

from support import SceneEnv

BLACK_FROM = 2, 7
KILLED_AT = 3, 5


class NodeEnv(SceneEnv):
    """Turns black on node-a, and is killed once on node-b. Its tally has a byte for each step."""

    def __init__(self, config):
        super().__init__(size=42, tamper=self._fail)
        self.node, self.folder = os.environ["STEPSCOPE_HOST"], Path(config["folder"])
        self.tally = self.folder / f"tally_{self.node}_{os.getpid()}"

    def step(self, action):
        result = super().step(action)
        with self.tally.open("ab") as tally:
            tally.write(b".")
        return result

    def _fail(self, frame, episode, step):
        if self.node == "node-a" and episode == BLACK_FROM[0] and step >= BLACK_FROM[1]:
            return frame * 0
        marker = self.folder / "killed"
        if self.node == "node-b" and (episode, step) == KILLED_AT and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return None
