"""The decoders. One `step` serves training, search and overlays.

    start(annotations) -> memory, state
    step(words, state, memory) -> output, glimpse, state
    logits(output) -> scores over the vocabulary

B images, N rows, D the annotations' width, H the LSTM's, E the embedding's, V words.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from caption.config import Settings
from caption.model.ops import PLAIN, Ops
from caption.model.readouts import Hard, Mean, Readout, Soft
from caption.model.records import Glimpse, Memory, State, Words
from caption.model.registry import look_up
from caption.model.rows import Rows
from caption.model.scores import SCORES
from caption.model.sensor import Sensor

READOUTS: dict[str, type[Readout]] = {"soft": Soft, "hard": Hard, "glimpse": Sensor, "none": Mean}


class Decoder(nn.Module):
    """What the decoders share: the annotations' projection, the first state, the LSTM and attention."""

    recurrent: nn.Linear  # the LSTM's gates, from all its inputs but the word
    vocabulary: nn.Linear
    feed_size = 0

    def __init__(self, settings: Settings, channels: int, words: int) -> None:
        super().__init__()
        hidden, self.rate = settings.hidden_size, settings.dropout
        same_width = look_up("--score", settings.score, SCORES).same_width
        projected = hidden if same_width else settings.annotation_size
        self.width = projected or channels
        self.projection = nn.Linear(channels, projected) if projected else None
        # The norm keeps tanh from saturating, which would leave every image with the same first state.
        inner = settings.embedding_size
        self.initial = nn.ModuleList(
            nn.Sequential(
                nn.Linear(channels, inner),
                nn.ReLU(),
                nn.Linear(inner, hidden),
                nn.LayerNorm(hidden, elementwise_affine=False),
                nn.Tanh(),
            )
            for _ in ("hidden", "cell")
        )
        self.embedding = nn.Embedding(words, settings.embedding_size)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.word_gates = nn.Linear(settings.embedding_size, 4 * hidden)
        self.attention = look_up("--readout", settings.readout, READOUTS)(settings, self.width)

    def drop(self, values: Tensor, active: bool = True) -> Tensor:
        if not (active and self.training and self.rate):
            return values
        if not values.is_cpu:
            return functional.dropout(values, self.rate)
        # A CPU draws random numbers slowly, so each draw of 64 bits decides four units.
        bits = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        kept = bits.view(torch.int16)[: values.numel()].view(values.shape) >= round((self.rate - 0.5) * 2**16)
        return values * kept.to(values.dtype).div_(1 - self.rate)

    def start(
        self, annotations: Tensor, ops: Ops = PLAIN, mode: str = "argmax", sampled: Tensor | None = None
    ) -> tuple[Memory, State]:
        """From annotations [B, rows, columns, channels]: the memory, and a state with a row an image."""
        images, rows, columns, channels = annotations.shape
        dtype = self.embedding.weight.dtype
        values = annotations.flatten(1, 2).to(dtype)
        mean = values.mean(1)
        if self.projection is not None:
            values = self.drop(ops.linear(self.projection, functional.layer_norm(values, (channels,))).relu())
            mean = self.drop(functional.layer_norm(mean, (channels,)))
        memory = Memory(values, self.attention.keys(values, ops), (rows, columns), ops, mode, sampled)
        hidden, cell = (network(mean).to(dtype) for network in self.initial)
        one_each = Rows(torch.arange(images, device=values.device), images, 1)
        return memory, State(hidden, cell, hidden.new_zeros(images, self.feed_size), one_each)

    def embed(self, ids: Tensor, ops: Ops = PLAIN) -> Words:
        """The work on words [N] that needs no state. Training does it for all steps at once."""
        embedding = self.embedding(ids)
        if not (ops.packed and ids.is_cpu):
            return Words(embedding, ops.linear(self.word_gates, embedding))
        distinct, places = ids.unique(return_inverse=True)  # most words of a batch are repeats
        return Words(embedding, ops.linear(self.word_gates, self.embedding(distinct)).index_select(0, places))

    def update(self, words: Words, extra: Tensor, state: State, ops: Ops) -> tuple[Tensor, Tensor]:
        """LSTM([E y; extra], h, c)"""
        gates = words.gates + ops.linear(self.recurrent, torch.cat([extra, state.hidden], -1))
        return ops.lstm(gates, state.cell)

    def step(self, words: Tensor | Words, state: State, memory: Memory) -> tuple[Tensor, Glimpse, State]:
        """Read the previous words [N], look at the images, and move the state on."""
        return self.advance(
            words if isinstance(words, Words) else self.embed(words, memory.ops), state, memory
        )

    def advance(self, words: Words, state: State, memory: Memory) -> tuple[Tensor, Glimpse, State]:
        raise NotImplementedError

    def logits(self, output: Tensor, ops: Ops = PLAIN, dropout: bool = True) -> Tensor:
        """The outputs of any number of steps, to scores [N, V]."""
        return ops.linear(self.vocabulary, self.drop(output, dropout))


class Bahdanau(Decoder):
    """Xu et al.'s decoder: attend with the previous state, then update.

    z_t = sigmoid(w . h_{t-1} + b) * attention(h_{t-1})
    h_t = LSTM([E y_{t-1}; z_t], h_{t-1})
    p_t = softmax(L_o tanh(E y_{t-1} + L_h h_t + L_z z_t))
    """

    def __init__(self, settings: Settings, channels: int, words: int) -> None:
        super().__init__(settings, channels, words)
        hidden, embedding = settings.hidden_size, settings.embedding_size
        self.gate = nn.Linear(hidden, 1) if settings.gate else None
        if self.gate is not None:  # it starts open: once shut, it keeps attention from learning
            nn.init.constant_(self.gate.bias, 2.0)
        self.recurrent = nn.Linear(self.width + hidden, 4 * hidden, bias=False)
        self.deep = nn.Linear(hidden + self.width, embedding)
        self.vocabulary = nn.Linear(embedding, words)

    def advance(self, words: Words, state: State, memory: Memory) -> tuple[Tensor, Glimpse, State]:
        context, glimpse = self.attention(state.hidden, state, memory)
        if self.gate is not None:
            context = memory.ops.linear(self.gate, state.hidden).sigmoid() * context
        hidden, cell = self.update(words, context, state, memory.ops)
        output = torch.cat([words.embedding, hidden, context], -1)
        return output, glimpse, State(hidden, cell, state.feed, state.rows, state.time + 1)

    def logits(self, output: Tensor, ops: Ops = PLAIN, dropout: bool = True) -> Tensor:
        embedding, rest = output.split([self.deep.out_features, self.deep.in_features], -1)
        deep = torch.tanh(embedding + ops.linear(self.deep, self.drop(rest, dropout)))
        return super().logits(deep, ops, dropout)


class Luong(Decoder):
    """Luong et al.'s decoder: update, then attend with the current state.

    h_t  = LSTM([E y_{t-1}; h~_{t-1}], h_{t-1})
    h~_t = tanh(W_c [attention(h_t); h_t])
    p_t  = softmax(W_s h~_t)
    """

    def __init__(self, settings: Settings, channels: int, words: int) -> None:
        super().__init__(settings, channels, words)
        hidden = settings.hidden_size
        self.feed_size = hidden if settings.input_feeding else 0
        self.recurrent = nn.Linear(self.feed_size + hidden, 4 * hidden, bias=False)
        self.combine = nn.Linear(self.width + hidden, hidden)
        self.vocabulary = nn.Linear(hidden, words)

    def advance(self, words: Words, state: State, memory: Memory) -> tuple[Tensor, Glimpse, State]:
        hidden, cell = self.update(words, state.feed, state, memory.ops)
        context, glimpse = self.attention(hidden, state, memory)
        output = memory.ops.linear(self.combine, torch.cat([context, hidden], -1)).tanh()
        feed = output if self.feed_size else state.feed
        return output, glimpse, State(hidden, cell, feed, state.rows, state.time + 1)


DECODERS: dict[str, type[Decoder]] = {"bahdanau": Bahdanau, "luong": Luong}


def build_decoder(settings: Settings, channels: int, words: int) -> Decoder:
    return look_up("--decoder", settings.decoder, DECODERS)(settings, channels, words)
