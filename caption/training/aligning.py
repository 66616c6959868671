"""The aligned decoder's start, from its encoder's text tower."""

from pathlib import Path

import torch

from caption.errors import warn
from caption.features.extraction import Features
from caption.features.texts import text_vectors
from caption.inference.captioner import Captioner
from caption.inference.checkpoint import Checkpoint
from caption.inference.saved import stored_vocabulary
from caption.model.annotations import Annotations
from caption.model.decoders.aligned import Aligned

SAMPLE = 256  # training images at most, from which the annotations' centre and spread are taken


def start_from_text(
    model: Captioner,
    source: Checkpoint | None,
    features: Features | None,
    images: int,
    cache: str | Path | None,
) -> None:
    """A model that starts from an aligned `source` only looks up its new words."""
    decoder, backbone, words = model.decoder, model.encoder.backbone, model.vocabulary.words
    if not (isinstance(decoder, Aligned) and model.settings.text_start):
        return
    head, device = backbone.text_head(), model.encoder.mean.device
    if head is None or features is None:
        cause = (
            "the pretrained last stage of SigLIP, base or large"
            if head is None
            else "images, which `caption.train` has"
        )
        warn(f"No effect from --text-start: it needs {cause}. The words' vectors are random.")
    elif source is not None and decoder.basis.any():
        if new := words[len(stored_vocabulary(source).words) :]:
            decoder.name_words(text_vectors(model.settings.encoder, new, device, cache))
    else:
        sample = Annotations.of(features.annotations(range(0, images, -(-images // SAMPLE))))
        decoder.align(
            text_vectors(model.settings.encoder, words, device, cache), head, sample.to("cpu", torch.float32)
        )
