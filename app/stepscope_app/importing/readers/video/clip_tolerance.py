"""Takes a codec's noise out of blank and frozen pictures, which the frame checks need exact."""

from __future__ import annotations

import numpy as np
from PIL import Image

from stepscope import rules
from stepscope.store.schema import Array
from stepscope_app.importing.readers.video.clip_decoding import Picture

# Levels of 255. Ringing on a blank picture reaches this in single pixels, and averages out to
# this in blocks of 4x4.
BLANK_PIXELS = 48
BLANK_BLOCKS = 10
# The first frame after a cut keeps a ghost of the scene, with up to this share of its contrast.
GHOST_SHARE = 0.15
# Levels of brightness by which a block of 2x2 pixels may differ in a repeat. Pong's ball makes 60.
NOISE = 14
# A picture that has stood for this many frames is given more, as the encoder goes on refining it,
STANDING_FRAMES = 3
NOISE_WHEN_STANDING = 30
# and more again for a key frame, which draws every edge anew.
NOISE_OF_KEY_FRAME = 90
# Noise averages out over larger blocks, and motion does not. By their side, the share that is left.
SHARES = {2: 1.0, 4: 0.45, 16: 0.18}


class Denoiser:
    """For one clip. Frames are compared with the first of a spell, so slow motion adds up."""

    def __init__(self) -> None:
        self._shown: Array | None = None
        self._first = self._low = self._high = np.zeros((0, 0), np.float32)
        self._repeats = 0

    def clean(self, picture: Picture) -> Array:
        """One colour if it is nearly that, the earlier picture if it is nearly that, or itself."""
        pixels = picture.pixels
        if not picture.is_lossy:
            return pixels
        image = Image.fromarray(pixels)
        brightness = np.asarray(image.convert("L").reduce(2), np.float32)
        if np.ptp(brightness) <= BLANK_PIXELS and self._is_blank(image):
            self._shown = None
            return np.full_like(pixels, np.median(np.asarray(image.reduce(4)), axis=(0, 1)))
        if self._shown is None or self._shown.shape != pixels.shape:
            return self._show(pixels, brightness)
        if not self._is_repeat(brightness, picture.is_key):
            return self._show(pixels, brightness)
        self._repeats += 1
        if picture.is_key:  # What follows lies between the two drawings of the picture.
            self._low = np.minimum(self._first, brightness)
            self._high = np.maximum(self._first, brightness)
        return self._shown

    def _show(self, pixels: Array, brightness: Array) -> Array:
        self._shown, self._repeats = pixels, 0
        self._first = self._low = self._high = brightness
        return pixels

    def _is_repeat(self, brightness: Array, is_key: bool) -> bool:
        noise = NOISE_WHEN_STANDING if self._repeats >= STANDING_FRAMES else NOISE
        if is_key and self._repeats:
            noise = NOISE_OF_KEY_FRAME
        excess = Image.fromarray(brightness - np.clip(brightness, self._low, self._high))
        return all(
            np.abs(np.asarray(excess.reduce(side // 2))).max() <= share * noise
            for side, share in SHARES.items()
        )

    def _is_blank(self, image: Image.Image) -> bool:
        ghost = 0 if self._shown is None else GHOST_SHARE * np.ptp(self._first)
        blocks = max(BLANK_BLOCKS, min(ghost, rules.BLANK_SPREAD))
        return bool(_spread(image) <= BLANK_PIXELS and _spread(image.reduce(4)) <= blocks)


def _spread(image: Image.Image) -> int:
    return max(int(np.ptp(np.asarray(channel))) for channel in image.split())
