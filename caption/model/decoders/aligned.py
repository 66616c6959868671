"""A decoder for encoders whose cells share a space with text, as SigLIP's do.

Each word has a fixed vector t_v from the encoder's text tower, and the tower's own head carries a cell into that
space. So before any training a cell speaks for the words that it resembles, and what is learnt of common words
carries over to rare ones. With x_i the smoothed annotation, and all else as in Luong's decoder with the direct output:

    a_i  = [r_i; z_i],  r_i = relu(P x_i),  z_i = g * A x_i + F r_i + G mean_i x_i        A is fixed
    u_iv = U_v . r_i + t_v . z_i                                the evidence of cell i for word v
    E_v + B t_v  and  W_v + C t_v                               the word's embedding, and its output weights

B images, L locations, D the encoder's width, K that of r, z and t, V words.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from caption.config.parts import AlignedOptions
from caption.config.registry import SCORES, used_settings
from caption.errors import CaptionError
from caption.model.annotations import Annotations
from caption.model.decoders.luong import Luong
from caption.model.kernels import Linear, current

EVIDENCE = 1.5  # the deviation of t . z at the start


@dataclass(frozen=True)
class Thinned(Annotations):
    """Some of the locations, already smoothed."""

    whole: Tensor | None = None  # [B, D], the mean of them all


class Lexicon(nn.Module):
    """t [V, K]. It is random until `Aligned.align`, and is never trained."""

    vectors: Tensor

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.randn(words, width) / width**0.5)


class Embedding(nn.Embedding):
    def __init__(self, lexicon: Lexicon, size: int) -> None:
        super().__init__(len(lexicon.vectors), size)
        nn.init.normal_(self.weight, std=0.3)
        self.lexicon = [lexicon]  # in a list, so that it is saved only once
        self.shared = Linear(lexicon.vectors.shape[1], size, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        vectors = self.lexicon[0].vectors
        return super().forward(input) + self.shared(vectors[input] * vectors.shape[1] ** 0.5 / 2)


class Output(nn.Linear):
    def __init__(self, lexicon: Lexicon, size: int) -> None:
        super().__init__(size, len(lexicon.vectors))
        self.lexicon, self.shared = [lexicon], nn.Linear(lexicon.vectors.shape[1], size, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return current().affine(input, self.weight + self.shared(self.lexicon[0].vectors), self.bias)


class Evidence(nn.Linear):
    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__(*lexicon.vectors.shape[::-1], bias=False)
        self.lexicon = [lexicon]
        self.weight.data *= 0.1

    def forward(self, input: Tensor) -> Tensor:
        learnt, shared = input.chunk(2, -1)
        return current().affine(learnt, self.weight, None) + current().affine(
            shared, self.lexicon[0].vectors, None
        )


class Aligned(Luong):
    Options = AlignedOptions
    views = 2
    head: Tensor  # A [K, D]
    centre: Tensor  # [D], of the annotations
    basis: Tensor  # [K, D], from the text tower's space to t's
    text_centre: Tensor  # [D]

    @classmethod
    def check(cls, settings: Any) -> None:
        if SCORES.chosen(settings).same_width or not settings.annotation_size:
            raise CaptionError("--decoder aligned needs an --annotation-size, and a --score other than dot.")
        if not settings.direct and "direct" in used_settings(settings):
            raise CaptionError(
                "--decoder aligned needs the --direct output, through which cells speak for words."
            )

    def __init__(self, settings: AlignedOptions, channels: int, words: int) -> None:
        super().__init__(settings, channels, words)
        width, self.locations = settings.annotation_size, settings.training_locations
        self.lexicon = Lexicon(words, width)
        self.embedding = Embedding(self.lexicon, settings.embedding_size)
        self.vocabulary, self.evidence = Output(self.lexicon, settings.embedding_size), Evidence(self.lexicon)  # type: ignore[assignment]
        self.gain = nn.Parameter(torch.ones(width))
        self.from_cell, self.from_mean = Linear(width, width), Linear(channels, width, bias=False)
        for weight in (*self.from_cell.parameters(), self.from_mean.weight):
            nn.init.zeros_(weight)
        self.register_buffer("head", torch.randn(width, channels) / channels**0.5)
        self.register_buffer("basis", torch.zeros(width, channels))
        for name in ("centre", "text_centre"):
            self.register_buffer(name, torch.zeros(channels))

    def feature_layers(self) -> list[nn.Module]:
        return [*super().feature_layers(), self.from_mean]

    @torch.no_grad()
    def align(self, texts: Tensor, head: Tensor, sample: Tensor) -> None:
        """From the vectors [words, D] of the vocabulary's last words, the head [D, D], and annotations [n, D].

        t keeps the K directions in which the words differ most.
        """
        texts = functional.normalize(texts, dim=-1)
        self.text_centre.copy_(texts.mean(0))
        directions = torch.linalg.svd(
            functional.normalize(texts - self.text_centre, dim=-1), full_matrices=False
        ).Vh
        self.basis[: len(directions)] = directions[: len(self.basis)]
        self.lexicon.vectors.zero_()
        self.name_words(texts)
        self.centre.copy_(sample.mean(0))
        head = self.basis @ head
        spread = ((sample - self.centre) @ head.T @ self.lexicon.vectors.T).std()
        self.head.copy_(head * EVIDENCE / spread.clamp_min(1e-6))

    @torch.no_grad()
    def name_words(self, texts: Tensor) -> None:
        """Set t of the vocabulary's last words."""
        centred = functional.normalize(functional.normalize(texts, dim=-1) - self.text_centre, dim=-1)
        self.lexicon.vectors[-len(texts) :] = centred @ self.basis.T

    def thinned(self, annotations: Annotations) -> Annotations:
        """Smoothed cells are much like their neighbours, so a few teach nearly as much as all."""
        if annotations.mask is not None or not 0 < self.locations < annotations.values.shape[1]:
            return annotations
        annotations = annotations.to(self.gain.dtype)
        kept = torch.rand_like(annotations.boxes[0, :, 0]).argsort()[: self.locations]
        return Thinned(
            self._smoothed(annotations, kept), annotations.boxes[:, kept], whole=annotations.mean()
        )

    def _smoothed(self, annotations: Annotations, at: Tensor | slice) -> Tensor:
        values = annotations.values
        return annotations.blurred(values, self.smoothing, at) if self.smoothing else values[:, at]

    def project(self, annotations: Annotations) -> tuple[Tensor, Tensor]:
        if isinstance(annotations, Thinned) and annotations.whole is not None:
            cells, mean = annotations.values, annotations.whole
        else:
            cells, mean = self._smoothed(annotations, slice(None)), annotations.mean()
        assert self.projection is not None
        cells, mean = (
            cells - self.centre,
            self.drop(functional.layer_norm(mean - self.centre, mean.shape[1:])),
        )
        learnt = self.drop(self.projection(cells / 2).relu())
        shared = self.gain * current().affine(cells, self.head, None) + self.from_cell(learnt)
        return torch.cat([learnt, self.drop(shared + self.from_mean(mean)[:, None])], -1), mean
