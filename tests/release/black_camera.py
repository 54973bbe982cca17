"""A training program that needs only numpy. Its camera turns black at episode 3, step 12."""

import numpy as np

import stepscope


class Camera:
    episode, steps, moment = -1, 0, 0

    def reset(self):
        self.episode, self.steps = self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        return self._observe(), 1.0, False, self.steps == 40, {}

    def _observe(self):
        self.moment += 1
        rows, columns = np.mgrid[:48, :48]
        waves = [np.sin((rows + 2 * columns) / 19 + self.moment / 7 + shift) for shift in (0, 2, 4)]
        frame = (128 + 90 * np.dstack(waves)).astype(np.uint8)
        return np.zeros_like(frame) if self.episode == 3 and self.steps >= 12 else frame


env = stepscope.watch(Camera())
for _ in range(6):
    env.reset()
    while not env.step(0)[3]:
        pass
    with stepscope.phase("update"):
        stepscope.log(loss=0.5)
