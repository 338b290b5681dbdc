"""Merges the parts of an observation into one image and one vector."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from .spaces import Arrays

# Anything smaller is a grid of symbols, which resizing would blur.
MIN_IMAGE_SIDE = 8
# Black and white in pictures that are not uint8, the narrowest first.
PIXEL_RANGES = ((0, 1), (-0.5, 0.5), (-1, 1), (0, 255))


def is_image(dtype: object, shape: Sequence[int]) -> bool:
    """Whether one step's array is a uint8 picture, grey or with channels first or last."""
    return dtype == np.uint8 and has_image_shape(shape)


def has_image_shape(shape: Sequence[int]) -> bool:
    return len(shape) in (2, 3) and sorted(shape)[-2] >= MIN_IMAGE_SIDE


def as_pixels(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Values from ``black`` to ``white`` as uint8."""
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)


def merge(parts: Sequence[np.ndarray], image_size: int) -> Arrays:
    """Images are resized and joined by channel; all else is flattened. Time is the first axis."""
    images, vectors = [], []
    for part in parts:
        if is_image(part.dtype, part.shape[1:]):
            images.append(_resized(_channels_last(part), image_size))
        else:
            vectors.append(part.reshape(len(part), -1).astype(np.float32))
    groups = {"image": images, "vector": vectors}
    return {key: np.concatenate(group, -1) for key, group in groups.items() if group}


def _channels_last(frames: np.ndarray) -> np.ndarray:
    if frames.ndim == 3:
        return frames[..., None]
    return np.moveaxis(frames, 1, -1) if frames.shape[1] < min(frames.shape[2:]) else frames


def _resized(frames: np.ndarray, size: int) -> np.ndarray:
    if frames.shape[1:3] == (size, size):
        return frames
    return np.stack([_resized_frame(frame, size) for frame in frames])


def _resized_frame(frame: np.ndarray, size: int) -> np.ndarray:
    # Pillow resizes RGB in one call, but has no mode for any number of channels.
    planes = [frame] if frame.shape[-1] == 3 else np.moveaxis(frame, -1, 0)
    images = [Image.fromarray(plane).resize((size, size), Image.Resampling.BOX) for plane in planes]
    return np.dstack([np.asarray(image) for image in images])
