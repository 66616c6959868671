"""Beam search and sampling, over a batch of images, through the decoder's three calls.

B images, K slots an image, N rows being stepped, V words. A caption that ends keeps its slot, so the
beam narrows, and an image is done when K captions have ended.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from caption.config import SearchSettings
from caption.data.vocabulary import END, PAD, START, UNKNOWN
from caption.model.decoders import Decoder
from caption.model.ops import PLAIN, Ops
from caption.model.readouts import draw
from caption.model.records import Glimpse
from caption.model.rows import Rows

POLL = 8  # off the CPU, ask only every so many steps whether all have ended: asking stalls the device


@dataclass(frozen=True)
class Hypothesis:
    ids: list[int]  # without the end token
    log_prob: float  # with the end token's, unless cut off
    score: float  # what it is ranked by
    cut_off: bool
    weights: np.ndarray  # [words, locations]
    used: np.ndarray  # [words, locations]
    boxes: np.ndarray  # [words, scales, 4]


def ban(log_probs: Tensor, history: Tensor, no_repeat: int) -> Tensor:
    """Rule out, in place: special tokens, an empty caption, and repeats of an n-gram in history [N, t]."""
    time = history.shape[1]
    if no_repeat and time >= no_repeat:
        grams = history.unfold(1, no_repeat, 1)
        repeats = (grams[:, :, :-1] == history[:, None, time - no_repeat + 1 :]).all(-1)
        log_probs.scatter_(1, torch.where(repeats, grams[:, :, -1], PAD), -torch.inf)
    for token in (PAD, START, UNKNOWN) if time else (PAD, START, UNKNOWN, END):
        log_probs[:, token] = -torch.inf
    return log_probs


def _best(log_probs: Tensor, rows: Rows, totals: Tensor, room: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's best continuations: their totals, parent slots and words, each [B, K]."""
    width = rows.width
    best, words = log_probs.topk(min(width, log_probs.shape[1]))
    candidates = (rows.spread(best) + totals[:, :, None]).flatten(1)
    totals, picked = candidates.topk(width)
    totals = totals.masked_fill(torch.arange(width, device=room.device) >= room[:, None], -torch.inf)
    return totals, picked // best.shape[1], rows.spread(words).flatten(1).gather(1, picked)


def _sampled(
    log_probs: Tensor, rows: Rows, totals: Tensor, settings: SearchSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """The same, with each slot drawing its own next word."""
    probabilities = (log_probs / settings.temperature).softmax(-1)
    if settings.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        words = order.gather(1, draw(ranked * (ranked.cumsum(-1) - ranked < settings.top_p)))
    else:
        words = draw(probabilities)
    parents = torch.arange(rows.width, device=totals.device).expand_as(totals)
    return totals + rows.spread(log_probs.gather(1, words)[:, 0]), parents, rows.spread(words[:, 0])


@torch.no_grad()
def search(
    decoder: Decoder, annotations: Tensor, settings: SearchSettings, ops: Ops = PLAIN
) -> list[list[Hypothesis]]:
    """Up to `beam` captions for each image, best first; those that were cut off come last."""
    images, width, device = len(annotations), settings.beam, annotations.device
    shrink = ops.packed and annotations.is_cpu
    memory, state = decoder.start(annotations, ops, settings.mode)
    every = torch.arange(images * width, device=device)
    first = every[::width, None]  # each image's first slot

    totals = state.hidden.new_zeros(images, width)  # minus infinity in a slot that is not going on
    if not settings.temperature:
        totals[:, 1:] = -torch.inf
    room = torch.full((images,), width, device=device)
    history = torch.full((images * width, 1), START, device=device)
    paths = history[:, :0]  # for each word, its row among all the glimpses so far
    source = every // width  # the row of `state` that each slot continues
    glimpses, records, stepped = [], [], 0
    for time in range(settings.max_length):
        going = totals.flatten() > -torch.inf
        if (annotations.is_cpu or time % POLL == POLL - 1) and not going.any():
            break
        rows = Rows(going.nonzero()[:, 0] if shrink else every, images, width)
        output, glimpse, state = decoder.step(
            history[rows.slot, -1], state.take(source[rows.slot], rows), memory
        )
        log_probs = decoder.logits(output, ops, dropout=False).log_softmax(-1)
        log_probs = ban(log_probs, history[rows.slot, 1:], settings.no_repeat)
        if settings.temperature:
            totals, parents, words = _sampled(log_probs, rows, totals, settings)
        else:
            totals, parents, words = _best(log_probs, rows, totals, room)

        parents = (parents + first).flatten()
        source = rows.spread(every[: len(rows)]).flatten()[parents]
        history = torch.cat([history[parents], words.view(-1, 1)], 1)
        paths = torch.cat([paths[parents], stepped + source[:, None]], 1)
        stepped += len(rows)
        glimpses.append(glimpse)
        ended = ((words == END) | (time == settings.max_length - 1)) & (totals > -torch.inf)
        records.append(_Ended.of(ended.flatten(), totals.flatten(), history, paths, shrink))
        room = room - ended.sum(1)
        totals = totals.masked_fill(ended, -torch.inf)
    return _collect(records, Glimpse.join(glimpses), images, settings)


@dataclass(frozen=True)
class _Ended:
    """Slots after one step; those whose total is finite ended there."""

    slots: Tensor
    totals: Tensor
    history: Tensor
    paths: Tensor

    @staticmethod
    def of(ended: Tensor, totals: Tensor, history: Tensor, paths: Tensor, shrink: bool) -> "_Ended":
        slots = ended.nonzero()[:, 0] if shrink else torch.arange(len(ended), device=ended.device)
        return _Ended(slots, totals.masked_fill(~ended, -torch.inf)[slots], history[slots, 1:], paths[slots])


def _collect(
    records: list[_Ended], seen: Glimpse, images: int, settings: SearchSettings
) -> list[list[Hypothesis]]:
    weights, used, boxes = (tensor.float().cpu().numpy() for tensor in (seen.weights, seen.used, seen.boxes))
    found: list[list[tuple[int, Hypothesis]]] = [[] for _ in range(images)]
    for record in records:
        columns = (record.slots, record.totals, record.history, record.paths)
        for slot, total, ids, path in zip(*(column.tolist() for column in columns), strict=True):
            if total == -torch.inf:
                continue
            score, cut_off = total / len(ids) ** settings.length_penalty, ids[-1] != END
            if not cut_off:
                ids, path = ids[:-1], path[:-1]
            hypothesis = Hypothesis(ids, total, score, cut_off, weights[path], used[path], boxes[path])
            found[slot // settings.beam].append((slot, hypothesis))

    def rank(entry: tuple[int, Hypothesis]) -> tuple[float, ...]:
        """Samples stay in the order of their slots: the first is then a fair draw."""
        slot, hypothesis = entry
        return (slot,) if settings.temperature else (hypothesis.cut_off, -hypothesis.score)

    return [[hypothesis for _, hypothesis in sorted(own, key=rank)] for own in found]
