"""Images as users give them, made ready for the encoder in threads."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from caption.base.maps import Box
from caption.base.prefetch import prefetch
from caption.data.arrays import array_image
from caption.data.dataset import Example
from caption.data.transform import Transform
from caption.errors import CaptionError, warn
from caption.features.encoder import Encoder
from caption.features.extraction import THREADS
from caption.features.precomputed.source import PrecomputedFeatures, common_width
from caption.features.precomputed.store import Store
from caption.model.annotations import Annotations

Source = str | Path | Image.Image | np.ndarray | Tensor
Prepared = tuple[Path | Image.Image, Tensor, Box]  # the image, its pixels, and the part of it that they show


def several(images: Source | Iterable[Source]) -> Iterable[Source]:
    """One image as a list of one. An array of four dimensions is a batch."""
    if isinstance(images, np.ndarray | Tensor):
        return images if images.ndim == 4 else [images]
    return [images] if isinstance(images, str | os.PathLike | Image.Image) else images  # type: ignore[list-item]


def prepared(
    transform: Transform, images: Iterable[Source], on_error: Callable[[CaptionError], None] | None = None
) -> Iterator[Prepared]:
    def load(source: Source) -> Prepared | CaptionError:
        try:
            if isinstance(source, Tensor):
                source = source.detach().cpu()
                source = array_image((source.float() if source.is_floating_point() else source).numpy(), True)
            elif isinstance(source, np.ndarray):
                source = array_image(source, channels_first=False)
            image = Path(source) if isinstance(source, str | os.PathLike) else source
            return image, *transform(image)
        except CaptionError as error:
            return error

    # PIL images are read here, not in the threads: one of them may be given twice.
    def opened(source: Source) -> Source:
        if isinstance(source, Image.Image):
            with contextlib.suppress(OSError):
                source.load()
        return source

    for result in prefetch(load, map(opened, images), 32, THREADS):
        if not isinstance(result, CaptionError):
            yield result
        elif on_error is None:
            raise result
        else:
            on_error(result)


def need_absent(encoder: Encoder) -> None:
    if not encoder.absent:
        raise CaptionError(
            f"This model reads photographs with {encoder.settings.encoder}. Leave out --features."
        )


def precomputed_for(
    encoder: Encoder, store: Store, images: Sequence[Path | Image.Image]
) -> Tensor | Annotations:
    """The features in `store` that bear these files' names."""
    need_absent(encoder)
    paths = [image for image in images if isinstance(image, Path)]
    if len(paths) < len(images):
        raise CaptionError("Features are found by the image's name, so give each image as a path.")
    found = store.match([Example(f"{path.parent.name}/{path.name}", path, (), path.name) for path in paths])
    common_width(found.values(), encoder.shape[2])
    features = PrecomputedFeatures([found[path] for path in paths], paths)
    if not features.located:
        warn(f"The features in {store.path} have no boxes, so their maps cannot be placed on a photograph.")
    return features.annotations(range(len(paths)))
