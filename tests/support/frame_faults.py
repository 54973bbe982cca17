"""Ways in which an observation goes wrong.

Each takes the true frame, the last good one and a random generator, and returns what is shown.
"""

import numpy as np


def black(frame, held, random):
    return np.zeros_like(frame)


def one_colour(frame, held, random):
    return np.full_like(frame, (70, 130, 180))


def faint_noise(frame, held, random):
    return random.integers(10, 17, frame.shape, np.uint8)


def black_with_overlay(frame, held, random):
    """As when the scene is lost, and a counter is still drawn over it."""
    shown = np.zeros_like(frame)
    shown[2:6, 2:10] = 255 * random.integers(2, size=(4, 8, 1))
    return shown


def frozen(frame, held, random):
    return held.copy()


def noise(frame, held, random):
    return np.frombuffer(random.bytes(frame.size), np.uint8).reshape(frame.shape).copy()


def wrong_stride(frame, held, random):
    height, width, channels = frame.shape
    return np.resize(frame, (height, width + 3, channels))[:, :width].copy()


def half_drawn(frame, held, random):
    shown = frame.copy()
    shown[len(frame) // 2 :] = 0
    return shown


def half_stale(frame, held, random):
    return np.concatenate([frame[: len(frame) // 2], held[len(frame) // 2 :]])


def upside_down(frame, held, random):
    return frame[::-1].copy()


def swapped_colours(frame, held, random):
    return frame[..., ::-1].copy()


def cropped(frame, held, random):
    return frame[:-1].copy()


def not_a_number(frame, held, random):
    shown = frame.copy()
    shown.flat[0] = np.nan
    return shown
