"""The maps and log-probabilities of captions that are given."""

from collections.abc import Sequence

import torch

from caption.model.annotations import Annotations
from caption.model.attention.estimator import one_hot
from caption.model.captions import Captions
from caption.model.decoders.base import Decoder
from caption.model.hypothesis import Hypothesis, Trail
from caption.model.records import Glimpse


@torch.no_grad()
def follow(
    decoder: Decoder, annotations: Annotations, captions: Sequence[Sequence[Sequence[int]]], mode: str
) -> list[Hypothesis]:
    """From each image's captions, as ids with their end token, in the order given."""
    packed = Captions.pack(captions)
    paths = packed.padded(torch.arange(len(packed.targets)))[:, packed.order.argsort()].T.numpy()
    packed = packed.to(annotations.values.device)
    memory, state = decoder.open(annotations, mode)
    outputs, seen = decoder.force(memory, state, packed)
    step = (outputs, seen, memory, packed.tokens)
    log_probs = decoder.log_probs(*step).gather(1, packed.targets[:, None])[:, 0].cpu().numpy()
    posterior = decoder.posterior(*step, packed.targets) if decoder.has_posterior(memory.mode) else None
    if posterior is not None and mode == "joint":  # the word was chosen together with its best location
        seen = Glimpse(
            seen.weights, one_hot(posterior.argmax(-1, keepdim=True), posterior), extras=seen.extras
        )
    trail, found = Trail(seen, annotations, posterior), []
    given = ((image, ids) for image, own in enumerate(captions) for ids in own)
    for (image, ids), path in zip(given, paths, strict=True):
        total, words = float(log_probs[path[: len(ids)]].sum()), path[: len(ids) - 1]
        maps = trail.of(image, words)
        found.append(Hypothesis(list(ids[:-1]), total, total, False, **maps, word_log_probs=log_probs[words]))
    return found
