"""One process's share of a step, made ready on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from caption.config.registry import used_settings
from caption.config.settings import Settings
from caption.model.annotations import Annotations
from caption.model.captions import Captions, send

BUCKET = 8  # steps; captions come in only a few lengths where each needs a CUDA graph of its own


@dataclass(frozen=True)
class Batch:
    images: list[int]  # places in the corpus
    inputs: Tensor | Annotations  # annotations, or pixels while the encoder learns
    captions: Captions  # each caption `samples` times over, side by side
    sampled: Tensor  # [B], false where an image is read by expectation
    control: tuple[Captions, Tensor] | None  # the sampled images' captions, and their tokens' places
    weight: (
        float | Tensor
    )  # of each caption in the loss; zero when this process only keeps step with the others
    image_weight: float  # likewise, of each image


def sampling_chance(settings: Settings, done: float) -> float:
    """That an image's locations are drawn, when the share `done` of the training is behind us."""
    return 1 - settings.expectation * (1 - settings.anneal * done)


def runs_dense(settings: Settings, device: torch.device) -> bool:
    return settings.tuned and device.type != "cpu"


def make_batch(
    images: list[int],
    inputs: Tensor | Annotations,
    ids: Sequence[list[list[int]]],
    sampled: np.ndarray,
    settings: Settings,
    device: torch.device,
    weights: tuple[float, float] | None = None,
    packed: bool = False,
) -> Batch:
    """The tuned path off the CPU takes the captions dense, unless they are asked for `packed`."""
    used = used_settings(settings)
    samples = settings.samples if "samples" in used else 1
    repeated = [[one for one in own for _ in range(samples)] for own in ids]
    controlled = "control" in used and settings.control == "expectation"
    mask, control = torch.from_numpy(sampled), None
    if packed or not runs_dense(settings, device):
        captions = Captions.pack(repeated)
        if controlled and sampled.any():
            subset, places = captions.only(mask)
            control = subset.to(device), send(places, device)
        captions = captions.to(device)
    else:
        captions = Captions.dense(repeated, BUCKET if settings.compile else 1).to(device)
        control = (captions, captions.real) if controlled else None
    weight, image_weight = weights or (1 / sum(map(len, ids)), 1 / len(ids))
    inputs = send(inputs, device) if isinstance(inputs, Tensor) else inputs.sent(device)
    mask = send(mask, device)
    return Batch(images, inputs, captions, mask, control, weight / samples, image_weight)
