"""The loss of a batch under the true captions, for every decoder and every kind of attention.

    -log p(y | a)  +  coverage * sum_i (1 - sum_t alpha_ti)^2  +  the estimator's term

summed over each caption's real words and averaged over captions. P real tokens, V words.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from caption.config.settings import LossSettings
from caption.model.annotations import Annotations
from caption.model.attention.estimator import Estimator, Lesson
from caption.model.batches import Batch
from caption.model.decoders.base import Decoder, evaluating
from caption.model.records import Glimpse, Measures, Memory, State


@dataclass(frozen=True)
class Taught:
    loss: Tensor
    measures: Measures
    log_probs: Tensor  # [P, V]
    seen: Glimpse


def teach(
    decoder: Decoder,
    estimator: Estimator | None,
    settings: LossSettings,
    annotations: Tensor | Annotations,
    batch: Batch,
    done: float | Tensor,
    total: Callable[[Tensor], Tensor] = lambda alone: alone,
) -> Taught:
    """`done` is the share of the training that is behind us; `total` sums over processes."""
    captions = batch.captions
    memory, state = decoder.open(annotations, estimator.training_mode if estimator else "auto", batch.sampled)
    own_words = settings.scheduled_sampling and settings.scheduled_sampling * float(done)
    outputs, seen = decoder.force(memory, state, captions, own_words)
    log_probs = decoder.log_probs(outputs, seen, memory, captions.tokens)
    losses, right = memory.ops.cross_entropy(log_probs, captions.targets, settings.label_smoothing)
    loss, right = captions.masked(losses).sum(), captions.masked(right)
    count = right.new_full((), len(right)) if captions.going is None else captions.going.sum()
    measures: Measures = {"loss": (-right.sum(), count)}
    if settings.coverage:
        unseen, mask = 1 - captions.padded(seen.weights).sum(0), memory.annotations.mask
        unseen = unseen if mask is None else unseen * mask[captions.rows.image]
        unseen = unseen if captions.going is None else unseen * captions.going[: len(unseen), None]
        loss = loss + settings.coverage * (unseen**2).sum()
    if estimator is not None:
        gains = partial(_gains, decoder, batch, outputs, seen, memory, state)
        log_prob, entropy = (
            None if one is None else captions.masked(one) for one in (seen.log_prob, seen.entropy)
        )
        real = replace(seen, log_prob=log_prob, entropy=entropy)
        term, more = estimator(Lesson(batch, real, right, gains, done, total))
        loss, measures = loss + term, measures | more
    return Taught(loss * batch.weight, measures, log_probs, seen)


@torch.no_grad()
def _gains(
    decoder: Decoder, batch: Batch, outputs: Tensor, seen: Glimpse, memory: Memory, state: State
) -> Tensor:
    """Both passes are scored without the output's dropout, whose noise would drown the difference."""
    gains = memory.values.new_zeros(len(outputs))
    if batch.control is None:
        return gains
    captions, places = batch.control
    expected = replace(memory, mode="expectation", sampled=None)
    passes = (outputs[places], seen[places], memory), (*decoder.force(expected, state, captions), expected)
    with evaluating(decoder):
        chosen, usual = (
            decoder.log_probs(*one, captions.tokens).gather(1, captions.targets[:, None])[:, 0]
            for one in passes
        )
    return gains.index_copy_(0, places, chosen - usual)
