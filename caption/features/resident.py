"""Features that stay on a GPU, so that a batch costs the host nothing but its indices."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from caption.features.extraction import Features, LiveFeatures
from caption.model.captions import send

log = logging.getLogger(__name__)
SHARE = 0.6  # of the free memory that they may take
AT_ONCE = 256  # images


class ResidentFeatures:
    def __init__(self, table: Tensor) -> None:
        self.table = table  # [images, R, C, D]

    def annotations(self, indices: Sequence[int]) -> Tensor:
        return self.table.index_select(0, send(torch.tensor(list(indices)), self.table.device))

    inputs = annotations


def resident(features: Features, images: int, device: torch.device) -> Features:
    """The same features, on the device if they are grids and fit there."""
    if device.type != "cuda" or isinstance(features, LiveFeatures):
        return features
    first = features.annotations([0])
    if not isinstance(first, Tensor):
        return features
    needed, (free, _) = images * first.nbytes, torch.cuda.mem_get_info(device)
    if needed > SHARE * free:
        log.info(
            f"The features take {needed / 1e9:.1f} GB, too much to stay on {device}, so they are sent batch by batch."
        )
        return features
    table = torch.empty(images, *first.shape[1:], dtype=first.dtype, device=device)
    for start in range(0, images, AT_ONCE):
        part = features.annotations(range(start, min(start + AT_ONCE, images)))
        assert isinstance(part, Tensor)
        table[start : start + AT_ONCE] = send(part, device)
    return ResidentFeatures(table)
