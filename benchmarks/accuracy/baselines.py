"""What one would try first. Each gives, for every frame of a stream, whether it is flagged."""

import itertools
import re
import subprocess
import tempfile

import numpy as np

FRAMES_PER_SECOND = 30


def equal_to_the_last(frames):
    return np.array([False, *(np.array_equal(*pair) for pair in itertools.pairwise(frames))])


def ffmpeg(frames):
    """`blackdetect` and `freezedetect` at their defaults."""
    height, width, _ = frames[0].shape
    command = (
        f"ffmpeg -nostats -filter_threads 1 -threads 1 -f rawvideo -pix_fmt rgb24"
        f" -s {width}x{height} -r {FRAMES_PER_SECOND} -i - -vf blackdetect,freezedetect -f null -"
    )
    with tempfile.TemporaryFile() as video:
        video.writelines(frame.tobytes() for frame in frames)
        video.seek(0)
        text = subprocess.check_output(
            command.split(), stdin=video, stderr=subprocess.STDOUT, text=True
        )
    flagged = np.zeros(len(frames), bool)
    # `freezedetect` counts from the last good frame, which the frozen ones repeat.
    for state, lead in (("black", 0), ("freeze", 1)):
        starts, ends = (
            [round(float(time) * FRAMES_PER_SECOND) for time in re.findall(pattern, text)]
            for pattern in (rf"{state}_start: ?([\d.]+)", rf"{state}_end: ?([\d.]+)")
        )
        for start, end in itertools.zip_longest(starts, ends):
            flagged[start + lead : end] = True
    return flagged
