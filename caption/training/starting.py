"""A model's first weights: fresh, from word vectors, or from another model."""

import logging
from collections import Counter
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import torch

from caption.config import DecoderSettings, EncoderSettings, SearchSettings, Settings
from caption.data.corpus import Corpus
from caption.data.vectors import read_vectors
from caption.data.vocabulary import END, Vocabulary
from caption.errors import CaptionError
from caption.model.captioner import Captioner
from caption.model.checkpoint import Checkpoint
from caption.model.encoder import Encoder
from caption.model.saved import stored_encoder, stored_settings, stored_vocabulary

log = logging.getLogger(__name__)
PER_WORD = ("embedding.weight", "vocabulary.weight", "vocabulary.bias")


def inherited_settings(source: Checkpoint) -> Settings:
    """A run that starts from a model takes its shape, and how it searches; not how it was trained."""
    stored = asdict(stored_settings(source))
    names = chain(EncoderSettings.names(), DecoderSettings.names(), SearchSettings.names())
    return Settings(**{name: stored[name] for name in names})


def new_encoder(settings: Settings, source: Checkpoint | None) -> Encoder:
    torch.manual_seed(settings.seed)
    if source is None:
        return Encoder(settings)
    before = stored_settings(source)
    if (before.encoder, before.stage) != (settings.encoder, settings.stage):
        raise CaptionError(
            f"--init {source.path} was trained on {before.encoder} at stage {before.stage}, so it cannot "
            f"read {settings.encoder} at stage {settings.stage}. Leave out --encoder and --stage, or --init."
        )
    return stored_encoder(source, settings)


def new_model(
    settings: Settings, encoder: Encoder, corpus: Corpus, tokeniser: str, source: Checkpoint | None
) -> Captioner:
    captions = chain.from_iterable(corpus.words)
    vocabulary = Vocabulary.build(captions, tokeniser, settings.min_count, settings.max_vocabulary)
    known: tuple[str, ...] = ()
    if source is not None:
        known = stored_vocabulary(source).words
        vocabulary = Vocabulary(known, tokeniser).extended(vocabulary)
        log.info(f"Keeping {len(known):,} words and adding {len(vocabulary.words) - len(known):,}.")
    if not vocabulary.words:
        raise CaptionError(
            f"No word occurs {settings.min_count} times in the training captions. Lower --min-count."
        )
    torch.manual_seed(settings.seed)
    model = Captioner(settings, vocabulary, encoder)
    _start_from_frequencies(corpus, model)
    if source is not None:
        _copy_decoder(source, model)
    if settings.word_vectors and len(vocabulary.words) > len(known):
        _copy_vectors(Path(settings.word_vectors).expanduser(), set(vocabulary.words[len(known) :]), model)
    return model


@torch.no_grad()
def _start_from_frequencies(corpus: Corpus, model: Captioner) -> None:
    """Before it has learnt anything, the model predicts each word as often as it occurs."""
    counts, vocabulary = torch.ones(len(model.vocabulary)), model.vocabulary
    words = Counter(chain.from_iterable(chain.from_iterable(corpus.words)))
    counts.index_add_(0, torch.tensor(vocabulary.encode(words)), torch.tensor(list(words.values())).float())
    counts[END] += sum(map(len, corpus.words))
    model.decoder.vocabulary.bias.copy_(counts.log() - counts.log().mean())


def _copy_decoder(source: Checkpoint, model: Captioner) -> None:
    given, own = source.part("decoder."), model.decoder.state_dict()
    for name in given.keys() & own.keys():
        target = own[name][: len(given[name])] if name in PER_WORD else own[name]
        if target.shape != given[name].shape:
            raise CaptionError(
                f"--init {source.path} has {name} of shape {list(given[name].shape)}, but these settings need "
                f"{list(target.shape)}. Leave the decoder and its sizes as that model has them."
            )
        target.copy_(given[name])
    if fresh := sorted(own.keys() - given.keys()):
        log.info(f"Not in {source.path}, so starting afresh: {', '.join(fresh)}.")


@torch.no_grad()
def _copy_vectors(path: Path, words: set[str], model: Captioner) -> None:
    """The vectors are scaled, all by one factor, to the size of a fresh embedding."""
    vectors = read_vectors(path, words, model.settings.embedding_size)
    table, found = (
        model.decoder.embedding.weight,
        torch.stack([torch.from_numpy(v) for v in vectors.values()]),
    )
    table[model.vocabulary.encode(vectors)] = (
        found * table.std() / found.square().mean().sqrt().clamp_min(1e-8)
    )
    log.info(f"Found vectors for {len(vectors):,} of {len(words):,} words.")
