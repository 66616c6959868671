"""An LSTM that never reads the context can run along whole captions before anything attends. P tokens."""

from typing import Any

import torch
from torch import Tensor

from caption.model.captions import Captions
from caption.model.decoders.recurrent import Recurrent
from caption.model.kernels.private import has_whole_lstm, untouched, whole_lstm
from caption.model.records import Memory, Words


def unroll(
    decoder: Recurrent, memory: Memory, state: Any, captions: Captions
) -> tuple[Words, tuple[Tensor, ...], tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The P tokens' words, and step by step their h_{t-1}, h_t and c_t."""
    words = decoder.embed(captions.packed(captions.inputs), captions.tokens.image, memory)
    hidden, cell = (one.index_select(0, captions.rows.image) for one in (state.hidden, state.cell))
    steps = []
    for gates in words.gates.split(captions.sizes):
        before, cell = (
            (hidden, cell) if len(gates) == len(cell) else (hidden[: len(gates)], cell[: len(gates)])
        )
        hidden, cell = memory.ops.lstm(gates, cell, decoder.recurrent(before))
        steps.append((before, hidden, cell))
    return words, *zip(*steps, strict=True)  # type: ignore[return-value]


def hidden_states(decoder: Recurrent, memory: Memory, state: Any, captions: Captions) -> tuple[Words, Tensor]:
    """The words and h_t [P, H] alone, which on CUDA take one call of cuDNN."""
    reading = [decoder.word_gates, *([decoder.mean_gates] if decoder.mean_feeding else [])]
    skippable = all(map(untouched, (*reading, decoder.recurrent)))
    if not (captions.rows.dense and skippable and has_whole_lstm(captions.inputs.device)):
        words, _, hidden, _ = unroll(decoder, memory, state, captions)
        return words, torch.cat(hidden)
    ids, image = captions.inputs.flatten(), captions.tokens.image
    inputs = embedding = decoder.embedding(ids)
    if decoder.mean_feeding:
        inputs = torch.cat([embedding, memory.extras["gist"].index_select(0, image)], -1)
    first = [one.repeat_interleave(captions.width, 0) for one in (state.hidden, state.cell)]
    weights = (
        torch.cat([layer.weight for layer in reading], 1),
        decoder.recurrent.weight,
        decoder.word_gates.bias,
    )
    whole = whole_lstm(inputs.unflatten(0, tuple(captions.inputs.shape)), first, weights).flatten(0, 1)
    return Words(ids, embedding, embedding[:, :0], decoder.mean_share(embedding, image, memory)), whole
