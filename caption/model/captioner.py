"""A whole model: encoder, decoder, vocabulary and settings."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from caption.config import SearchSettings, Settings
from caption.data.prefetch import prefetch
from caption.data.vocabulary import END, Vocabulary
from caption.errors import CaptionError, warn
from caption.limits import MAX_WORDS
from caption.maps import Box
from caption.model.decoders import build_decoder
from caption.model.description import Description
from caption.model.encoder import Encoder
from caption.model.features import THREADS
from caption.model.forcing import Captions, force
from caption.model.ops import PLAIN, Ops, TunedOps
from caption.model.search import Hypothesis, search
from caption.tokenisers import join, tokenise

Source = str | Path | Image.Image
ROWS_AT_ONCE = 256


class Captioner(nn.Module):
    def __init__(self, settings: Settings, vocabulary: Vocabulary, encoder: Encoder) -> None:
        super().__init__()
        self.settings, self.vocabulary, self.encoder = settings, vocabulary, encoder
        self.decoder = build_decoder(settings, encoder.shape[2], len(vocabulary))

    @property
    def device(self) -> torch.device:
        return self.decoder.embedding.weight.device

    def ops(self) -> Ops:
        return TunedOps() if self.settings.tuned else PLAIN

    def search_settings(self, **options: Any) -> SearchSettings:
        """The model's own, with the options that are not None."""
        own = SearchSettings(**{name: getattr(self.settings, name) for name in SearchSettings.names()})
        chosen = own.updated({name: value for name, value in options.items() if value is not None})
        if chosen.top_p < 1 and not chosen.temperature:
            chosen = replace(chosen, temperature=1.0)
        return chosen if self.decoder.attention.stochastic else replace(chosen, mode="expectation")

    @contextlib.contextmanager
    def _inference(self, seed: int) -> Iterator[None]:
        """No dropout, no gradients, and draws that neither depend on nor disturb the caller's."""
        was_training, device = self.training, self.device
        self.eval()
        try:
            with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(seed)
                yield
        finally:
            self.train(was_training)

    def search(self, annotations: Tensor, settings: SearchSettings, seed: int = 0) -> list[list[Hypothesis]]:
        """The n best captions for annotations [images, rows, columns, channels]."""
        with self._inference(seed):
            return search(self.decoder, annotations.to(self.device), settings, self.ops())

    def follow(
        self, annotations: Tensor, captions: Sequence[Sequence[Sequence[str]]], mode: str, seed: int = 0
    ) -> list[Hypothesis]:
        """The maps and log-probability of each image's given captions (lists of words), in the order given."""
        ids = [[[*self.vocabulary.encode(words), END] for words in own] for own in captions]
        packed = Captions.pack(ids).to(self.device)
        with self._inference(seed):
            memory, state = self.decoder.start(annotations.to(self.device), self.ops(), mode)
            outputs, seen = force(self.decoder, memory, state, packed)
            log_probs = self.decoder.logits(outputs).log_softmax(-1).gather(1, packed.targets[:, None])
        rows = packed.order.argsort()
        totals = packed.padded(log_probs[:, 0]).sum(0)[rows].tolist()
        maps = [packed.padded(one)[:, rows].cpu().numpy() for one in (seen.weights, seen.used, seen.boxes)]
        given = [words[:-1] for own in ids for words in own]
        return [
            Hypothesis(words, totals[n], totals[n], False, *(one[: len(words), n].copy() for one in maps))
            for n, words in enumerate(given)
        ]

    def text(self, found: Hypothesis) -> str:
        return join(self.vocabulary.decode(found.ids), self.vocabulary.tokeniser)

    def description(self, image: Path | Image.Image, view: Box, found: Hypothesis, mode: str) -> Description:
        shape = (len(found.ids), *self.encoder.shape[:2])
        return Description(
            image=image,
            text=self.text(found),
            words=self.vocabulary.decode(found.ids),
            attention=found.weights.reshape(shape),
            used=found.used.reshape(shape),
            view=view,
            mode=mode,
            boxes=found.boxes if found.boxes.shape[1] else None,
            cut_off=found.cut_off,
            log_prob=found.log_prob,
        )

    def describe(self, images: Source | Iterable[Source], **options: Any) -> list[Description]:
        """Caption paths or PIL images. The options are those of `describe_each`."""
        return list(self.describe_each([images] if isinstance(images, Source) else images, **options))

    def describe_each(
        self,
        images: Iterable[Source],
        *,
        n_best: int = 1,
        seed: int = 0,
        on_error: Callable[[CaptionError], None] | None = None,
        **options: Any,
    ) -> Iterator[Description]:
        """Caption any number of images in constant memory.

        `options` are search settings, such as beam=3 or mode="sample". An image that cannot be read
        raises its error, or is passed over after `on_error` has been told.
        """
        settings = self.search_settings(**options)
        if not 1 <= n_best <= settings.beam:
            raise CaptionError(f"--n-best {n_best} must lie between 1 and the beam's width, {settings.beam}.")
        prepared = self._prepared(images, on_error)
        size = max(1, min(16, ROWS_AT_ONCE // settings.beam))
        while batch := list(islice(prepared, size)):
            annotations = self.encoder.extract(torch.stack([pixels for _, pixels, _ in batch]))
            for (image, _, view), found in zip(batch, self.search(annotations, settings, seed), strict=True):
                best, *rest = (self.description(image, view, one, settings.mode) for one in found[:n_best])
                yield replace(best, alternatives=tuple(rest))
            seed += 1

    def _prepared(
        self, images: Iterable[Source], on_error: Callable[[CaptionError], None] | None
    ) -> Iterator[tuple[Path | Image.Image, Tensor, Box]]:
        def load(source: Source) -> tuple[Path | Image.Image, Tensor, Box] | CaptionError:
            image = source if isinstance(source, Image.Image) else Path(source)
            try:
                return image, *self.encoder.transform(image)
            except CaptionError as error:
                return error

        # PIL images are read here, not in the threads: one of them may be given twice.
        def opened(source: Source) -> Source:
            if isinstance(source, Image.Image):
                with contextlib.suppress(OSError):
                    source.load()
            return source

        for result in prefetch(load, map(opened, images), 32, THREADS):
            if not isinstance(result, CaptionError):
                yield result
            elif on_error is None:
                raise result
            else:
                on_error(result)

    def attend(self, image: Source, text: str, mode: str | None = None, seed: int = 0) -> Description:
        """The maps for a caption of your own."""
        words = tokenise(text, self.vocabulary.tokeniser)
        if not 1 <= len(words) <= MAX_WORDS:
            raise CaptionError(f"The caption to attend has {len(words)} words; give from 1 to {MAX_WORDS}.")
        if strange := [word for word in words if word not in self.vocabulary.ids]:
            warn(f"Not in the model's vocabulary, so read as unknown: {', '.join(dict.fromkeys(strange))}.")
        mode = self.search_settings(mode=mode).mode
        source, pixels, view = next(self._prepared([image], None))
        (found,) = self.follow(self.encoder.extract(pixels[None]), [[words]], mode, seed)
        described = self.description(source, view, found, mode)
        return replace(described, words=words, text=join(words, self.vocabulary.tokeniser))

    def save(self, path: str | Path, half: bool = False) -> None:
        """Write one file that holds all but a pretrained encoder's unchanged weights."""
        from caption.model.saved import save_model

        save_model(self, Path(path), half=half)
