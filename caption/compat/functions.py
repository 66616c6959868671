"""Released functions and constants that the package itself no longer uses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from caption.analysis.correctness import Judging
from caption.base.maps import Maps
from caption.compat import likelihood
from caption.compat.members import renamed
from caption.compat.names import GONE, KEPT
from caption.config.registry import DECODERS, ENCODERS
from caption.config.request import Request
from caption.config.settings import EncoderSettings, Settings
from caption.data.dataset import Dataset, Example
from caption.data.regions import Regions
from caption.errors import CaptionError
from caption.fast.private import has_onednn
from caption.features.backbones import Backbone
from caption.features.extraction import Features
from caption.inference.captioner import Captioner
from caption.inference.checkpoint import Checkpoint
from caption.inference.saved import stored_settings
from caption.model.attention import hard
from caption.model.batches import Captions
from caption.model.decoders.base import Decoder
from caption.model.loss import compute_loss
from caption.model.state import Glimpse, Memory, State

MOVED = {module: tuple(homes.split()) for module, homes in (GONE | KEPT).items()}
ONEDNN = has_onednn()
FOOTER, SHADE, GLOW, TITLE_LINES = 64, 0.3, 0.2, 4
WARNING, ERROR = "warning: ", "error: "
PER_WORD = ("embedding.weight", "vocabulary.weight", "vocabulary.bias")
teach = renamed(compute_loss, done="progress")
sampling_chance = renamed(hard.sampling_chance, done="progress")


def build_backbone(settings: EncoderSettings, fetch: bool) -> Backbone:
    return ENCODERS.build(settings.updated({"pretrained": fetch}))


def build_decoder(settings: Settings, channels: int, words: int) -> Decoder:
    return DECODERS.build(settings, channels, words)


def force(
    decoder: Decoder, memory: Memory, state: State, captions: Captions, own_words: float = 0.0
) -> tuple[Tensor, Glimpse]:
    return decoder.force(memory, state, captions, own_words)


def plain(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return likelihood.plain(logits.log_softmax(-1), targets, smoothing)


def tuned(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return likelihood.tuned(logits, logits.log_softmax(-1), targets, smoothing)


def model_parts(model: Captioner) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return model.contents()


def save_model(model: Captioner, path: Path, half: bool = False) -> None:
    model.save(path, half)


def attention_correctness(
    model: Captioner,
    examples: Sequence[Example],
    features: Features,
    regions: Regions,
    mode: str,
    seed: int = 0,
) -> dict[str, float]:
    return Judging(model, examples, features, mode, seed).grounding(regions, deletion=False).figures()


def inherited_settings(source: Checkpoint) -> Settings:
    return Request.of(None, None, None).resolve(stored_settings(source), init=True)


def certain(weights: Tensor, query: Tensor) -> Glimpse:
    """The glimpse of a readout that drew nothing."""
    zeros = weights.new_zeros(len(weights))
    return Glimpse(weights, weights, zeros, zeros, query, weights.new_zeros(len(weights), 0, 4))


def relative_weights(maps: Maps) -> np.ndarray:
    """[T, R, C] each word's weights as fractions of its own peak."""
    weights = np.nan_to_num(np.asarray(maps.attention, np.float32), nan=0, posinf=0).clip(min=0)
    return weights / np.maximum(weights.max(axis=(1, 2), keepdims=True), 1e-30)


def check_output(path: Path, dataset: Dataset) -> None:
    if path.is_dir():
        raise CaptionError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists() and path.samefile(dataset.source):
        raise CaptionError(f"{path} is the data's own caption file. Write the output somewhere else.")
