"""Arrays of numbers as images. Their type states their range; it is never guessed from the values."""

import numpy as np
from PIL import Image

from caption.errors import CaptionError

CHANNELS = (1, 3, 4)  # grey, RGB, RGBA
_SLACK = 1e-3  # rounding in a float image's resizing


def array_image(values: np.ndarray, channels_first: bool) -> Image.Image:
    """`channels_first` says which layout is meant where both fit."""
    shape = list(values.shape)
    first, last = (
        (values.ndim == 3 and shape[axis] in CHANNELS for axis in (0, -1)) if shape else (False, False)
    )
    if not values.size or not (values.ndim == 2 or first or last):
        raise CaptionError(
            f"An array of shape {shape} is not an image. Give [height, width], or that with 1, 3 or 4 channels."
        )
    if first and (channels_first or not last):
        values = np.moveaxis(values, 0, -1)
    if values.dtype.kind == "f" or values.dtype == bool:
        if not -_SLACK <= values.min() <= values.max() <= 1 + _SLACK:
            raise CaptionError(
                f"An image of floats must lie between 0 and 1, and this spans {values.min():.3g} to "
                f"{values.max():.3g}. Give it before normalising, or as uint8 from 0 to 255."
            )
        values = (values.astype(np.float32) * 255).round().astype(np.uint8)
    if values.dtype != np.uint8:
        raise CaptionError(
            f"An image of {values.dtype} has no known range. Give uint8, or floats from 0 to 1."
        )
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
