"""Draws distorted digits from a stroke font, as the model's training data."""

import numpy as np

SIDE = 16
"""The image is SIDE pixels square."""
BOX = 12
"""The digit is centred, and scaled until its longer side spans BOX pixels. main.c does the same."""

# Each glyph is strokes parted by commas, and each stroke is points "xy" on a grid 7 wide and 9 high, y downwards.
GLYPHS = [
    ["20 40 62 66 48 28 06 02 20", "00 60 68 08 00", "30 51 64 57 38 17 04 11 30"],
    ["30 38", "12 30 38", "12 30 38, 08 68", "03 40 48"],
    ["02 10 40 61 63 08 68", "00 60 64 04 08 68", "01 20 40 62 54 16 08 68"],
    ["01 20 40 62 44 24 44 66 48 28 07", "00 60 68 08, 14 64", "00 60 34 65 67 48 08"],
    ["58 50 05 65", "00 04 64, 60 68", "20 05 65, 52 58"],
    ["60 00 03 43 65 67 48 18 07", "60 00 04 64 68 08", "60 10 04 44 66 48 08"],
    ["50 30 02 06 28 48 66 44 24 05", "60 00 08 68 64 04", "40 13 06 28 58 66 54 14"],
    ["00 60 28", "00 60 68", "00 60 28, 24 64", "01 00 60 35 38"],
    ["20 40 62 44 24 02 20, 24 06 28 48 66 44", "00 60 68 08 00, 04 64", "30 51 53 15 17 38 57 55 13 11 30"],
    ["63 44 24 02 20 40 62 66 48 18", "64 04 00 60 68 08", "64 14 02 10 60 68", "63 24 02 20 50 62 38"],
]


def distorted_segments(glyph: str, rng: np.random.Generator) -> np.ndarray:
    """The glyph's line segments as [segment, end, xy] in pixels, shaken, slanted and stretched."""
    strokes = [np.array([[int(x), int(y)] for x, y in stroke.split()], float) for stroke in glyph.split(",")]
    strokes = [stroke + rng.normal(0, 0.3, stroke.shape) for stroke in strokes]
    segments = np.concatenate([np.stack([stroke[:-1], stroke[1:]], axis=1) for stroke in strokes])
    segments = segments @ np.array([[rng.uniform(0.6, 1.5), rng.normal(0, 0.08)], [rng.normal(0, 0.18), 1]])
    low, high = segments.min(axis=(0, 1)), segments.max(axis=(0, 1))
    scale = (BOX - 1) * rng.uniform(0.88, 1.05) / (high - low).max()
    return (segments - (low + high) / 2) * scale + SIDE / 2 + rng.normal(0, 0.35, 2)


def draw(digit: int, rng: np.random.Generator) -> np.ndarray:
    """One image, with ink as 1 and paper as 0."""
    segments = distorted_segments(rng.choice(GLYPHS[digit]), rng)
    start, step = segments[:, 0], segments[:, 1] - segments[:, 0]
    centres = np.arange(SIDE) + 0.5
    offsets = np.stack(np.meshgrid(centres, centres), axis=-1)[:, :, None] - start
    along = np.clip((offsets * step).sum(-1) / (step * step).sum(-1), 0, 1)
    distance = np.linalg.norm(offsets - along[..., None] * step, axis=-1).min(-1)
    return np.clip(rng.uniform(0.8, 1.7) - distance, 0, 1)


def data_set(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Images as [count, SIDE, SIDE], and their digits."""
    digits = np.arange(count) % 10
    return np.array([draw(digit, rng) for digit in digits], np.float32), digits
