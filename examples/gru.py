"""A GRU decoder with multi-head attention. Use it with: --plugin gru.py --decoder gru --heads 4"""

import torch
from torch import nn

import caption


class GRUState(caption.State):
    hidden: torch.Tensor  # [rows, width]


@caption.register("gru")
class MultiHeadGRU(caption.Decoder):
    class Options(caption.DecoderOptions):  # which brings embedding_size and hidden_size
        heads: int = caption.setting(4, "attention heads", low=1)

    def __init__(self, settings, channels, words):
        super().__init__(settings, channels, words)
        width, self.heads = settings.hidden_size, settings.heads
        if width % self.heads:
            raise caption.CaptionError(f"--heads {self.heads} must divide --hidden-size {width}.")
        self.embedding = nn.Embedding(words, settings.embedding_size)
        self.cell = nn.GRUCell(settings.embedding_size, width)
        self.project = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 2 * width))
        self.first, self.query = nn.Linear(width, width), nn.Linear(width, width)
        self.vocabulary = nn.Linear(2 * width, words)

    def start(self, annotations):  # once for each image
        keys, values = self.project(annotations.values).chunk(2, -1)
        hidden = self.first(annotations.mean(values)).tanh()
        return caption.Memory(annotations, values, keys), GRUState(hidden, rows=annotations.rows)

    def step(self, words, state, memory):  # once for each word; a row is a caption, sample or beam
        hidden = self.cell(self.embedding(words), state.hidden)
        query, keys, values = (
            one.unflatten(-1, (self.heads, -1))
            for one in (self.query(hidden), memory.keys[state.rows.image], memory.values[state.rows.image])
        )
        scores = torch.einsum("nhd,nlhd->nhl", query, keys) / query.shape[-1] ** 0.5
        weights = memory.annotations.masked(scores, state.rows).softmax(-1)
        context = torch.einsum("nhl,nlhd->nhd", weights, values).flatten(1)
        glimpse = caption.Glimpse(weights.mean(1), extras={"heads": weights})
        return torch.cat([hidden, context], -1), glimpse, state.next(hidden=hidden)

    def logits(self, output):
        return self.vocabulary(output)
