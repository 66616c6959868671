"""`caption train`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from caption.base import ranks
from caption.base.cache import cache_root
from caption.config.effect import inert, name_inert
from caption.config.presets import Request
from caption.config.registry import MECHANISMS
from caption.config.settings import Settings
from caption.data.dataset import Dataset, Example
from caption.errors import CaptionError, warn
from caption.features.cache import digests
from caption.features.encoder import Encoder
from caption.features.extraction import CachedFeatures, Features, LiveFeatures
from caption.inference.checkpoint import Checkpoint, read_checkpoint
from caption.inference.origin import data_digest, fingerprints
from caption.inference.saved import find_model, model_name, restore_model, stored_origin, stored_settings
from caption.model.devices import enough_memory, pick_device
from caption.tasks.inputs import Data, open_data, unreadable
from caption.text.tokenisers import choose_tokeniser
from caption.training.corpus import Corpus
from caption.training.loop import Trainer
from caption.training.resuming import checkpoint_to_resume, finished
from caption.training.run import Progress, Run, stored_training
from caption.training.starting import encoder_name, inherited_settings, new_encoder, new_model, new_origin

log = logging.getLogger(__name__)


@enough_memory("--batch-size, --image-size or --grid")
def train(
    data: Data,
    out: str | Path,
    *,
    images: str | Path | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    preset: str | None = None,
    config: str | Path | None = None,
    encoder: str | nn.Module | None = None,
    device: str | torch.device = "auto",
    cache: str | Path | None = None,
    resume: bool = False,
    init: str | Path | None = None,
    overwrite: bool = False,
    **changes: Any,
) -> Run:
    """Train a captioner into the folder `out`. Any setting can be given by name, as in epochs=3."""
    run, module = Run(out), encoder if isinstance(encoder, nn.Module) else None
    if resume and overwrite:
        raise CaptionError("--resume goes on with a run and --overwrite discards it. Give one of them.")
    request = Request.of(
        preset, config, changes if encoder is None else changes | {"encoder": encoder_name(encoder)}
    )
    if not (resume or init):  # a mistake in the settings is told before any slow work
        request.over(Settings())
    with ranks.joined(pick_device(device)) as device, run.locked():
        last = checkpoint_to_resume(run, resume, overwrite)
        source = read_checkpoint(find_model(init)) if init and last is None else None
        settings = _settings(request, last, source)
        if last is not None and finished(last, settings, run):
            return run
        _announce(settings, request)
        dataset = open_data(
            data,
            images,
            image_column=image_column,
            caption_column=caption_column,
            split_column=split_column,
            encoding=encoding,
        )

        model = restore_model(last, settings, module) if last else None
        network = (model.encoder if model else new_encoder(settings, source, module)).to(device)
        if settings.encoder == "small-cnn" and not settings.finetune and source is None:
            warn("small-cnn has no pretrained weights: give --finetune 3 to train it.")
        network.unfreeze(settings.finetune)
        if model and not model.origin.version and dataset.split_by in ("file name", "unusual column"):
            dataset = dataset.hashed()  # as it was when the run started
            dataset.announce_splits()
        training, validation = _readable(dataset, settings, network, cache)
        tokeniser = model.vocabulary.tokeniser if model else settings.tokeniser
        if tokeniser == "auto":
            tokeniser = choose_tokeniser(text for example in training for text in example.captions)
        corpus = Corpus.of(training, tokeniser, settings.max_words)
        paths = [example.path for example in (*corpus.examples, *validation)]
        contents = digests(paths, cache_root(cache))
        identity = data_digest((corpus.examples, validation), contents)
        progress, state = stored_training(last) if last else (Progress(corpus.fingerprint()), None)
        if model and (
            progress.data != corpus.fingerprint() or model.origin.data_digest not in ("", identity)
        ):
            raise CaptionError(
                f"{run.folder} was trained or validated on other images or captions than {dataset.source}. "
                "Resume it with its own data, or start a new run from it with --init."
            )
        if model is None:
            model = new_model(settings, network, corpus, tokeniser, source)
            model.origin = new_origin(model, request.preset, source)
        known = fingerprints(corpus.examples, contents[: len(corpus.examples)], model.origin)
        model.origin = replace(model.origin, data=dataset.name, data_digest=identity, **known)
        model.name = model_name(run.best)
        model.origin.warn_of_overlap("val", validation, contents[len(corpus.examples) :], corpus.examples)
        log.info(
            f"Training on {len(corpus.examples):,} images, {sum(map(len, corpus.words)):,} captions and "
            f"{len(model.vocabulary.words):,} words; validating on {len(validation):,} images; device {device}."
        )
        features: Features = LiveFeatures(network, paths)
        if not settings.finetune:
            features = CachedFeatures(network, paths, cache).fill()
        Trainer(model.to(device), corpus, validation, features, run, progress).train(state)
    return run


def _settings(request: Request, last: Checkpoint | None, source: Checkpoint | None) -> Settings:
    """Of a run that goes on from `last`, starts from the model `source`, or starts afresh."""
    if last is not None:
        origin, stored = stored_origin(last), stored_settings(last)
        another = origin.version and origin.preset != request.preset
        settings = (request if another else request.resumed()).over(stored)
        same = encoder_name(settings.encoder) == encoder_name(stored.encoder)  # format 1 kept relative paths
        return settings.updated({"encoder": stored.encoder}) if same else settings
    settings = request.started().over(inherited_settings(source)) if source else request.over(Settings())
    return settings.updated({"encoder": encoder_name(settings.encoder)})


def _announce(settings: Settings, request: Request) -> None:
    """Name the mechanism, and whatever was asked for in vain."""
    reasons = inert(settings)
    parts = ", ".join(f"{kind} {getattr(settings, kind)}" for kind in MECHANISMS if kind not in reasons)
    log.info(f"Attention: {parts}; encoder {settings.encoder}.")
    name_inert(request.chosen, reasons)


def _readable(
    dataset: Dataset, settings: Settings, encoder: Encoder, cache: str | Path | None
) -> tuple[Sequence[Example], Sequence[Example]]:
    """The training and validation examples. Images whose features are cached are known to be good."""
    dataset = dataset.limited(settings.limit or None)
    training, validation = dataset.split("train"), dataset.splits["val"]
    if not validation and len(training) > 1:
        held = max(1, min(1000, len(training) // 10))
        training, validation = training[:-held], training[-held:]
        warn(
            f"{dataset.source} has no validation split, so the last {held} training images are held out for it."
        )
    unchecked: Sequence[Example] = (*training, *validation)
    if not settings.finetune:
        missing = CachedFeatures(encoder, [example.path for example in unchecked], cache).uncached()
        unchecked = [unchecked[index] for index in missing]
    bad = unreadable(unchecked, settings.skip_bad_images)
    kept = [[example for example in split if example.path not in bad] for split in (training, validation)]
    if not all(kept):
        raise CaptionError(f"{dataset.source} needs a readable image to train on and another to validate on.")
    return kept[0], kept[1]
