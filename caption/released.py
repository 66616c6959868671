"""Functions of 0.1.0 whose work is now done elsewhere, for the programs that call them. See aliases.py."""

from torch import Tensor

from caption.config.registry import DECODERS, ENCODERS
from caption.config.settings import EncoderSettings, Settings
from caption.model.captions import Captions
from caption.model.decoders.base import Decoder
from caption.model.encoders.backbones import Backbone
from caption.model.kernels import likelihood
from caption.model.records import Glimpse, Memory, State


def build_backbone(settings: EncoderSettings, fetch: bool) -> Backbone:
    return ENCODERS.build(settings.updated({"pretrained": fetch}))


def build_decoder(settings: Settings, channels: int, words: int) -> Decoder:
    return DECODERS.build(settings, channels, words)


def force(
    decoder: Decoder, memory: Memory, state: State, captions: Captions, own_words: float = 0.0
) -> tuple[Tensor, Glimpse]:
    with memory.ops.active():
        return decoder.force(memory, state, captions, own_words)


def plain(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return likelihood.plain(logits.log_softmax(-1), targets, smoothing)


def tuned(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return likelihood.tuned(logits, logits.log_softmax(-1), targets, smoothing)
