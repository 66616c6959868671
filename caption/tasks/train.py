"""`caption train`."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from caption import ranks
from caption.config import Settings, flag
from caption.data.corpus import Corpus
from caption.data.dataset import Dataset, Example
from caption.devices import pick_device
from caption.errors import CaptionError, warn
from caption.model.checkpoint import Checkpoint, damaged, read_checkpoint
from caption.model.encoder import Encoder
from caption.model.features import CachedFeatures, Features, LiveFeatures
from caption.model.saved import find_model, restore_model, stored_settings
from caption.presets import resolve
from caption.tasks.inputs import Data, open_data, unreadable
from caption.tokenisers import choose_tokeniser
from caption.training.loop import STATE, Trainer, phase_goes_on
from caption.training.run import Progress, Run
from caption.training.starting import inherited_settings, new_encoder, new_model

log = logging.getLogger(__name__)
MAY_CHANGE = {  # on resuming
    *("epochs", "scst_epochs", "patience", "learning_rate", "encoder_learning_rate", "scst_learning_rate"),
    *("clip", "precision", "tuned", "compile", "monitor", "checkpoint_minutes"),
}


def train(
    data: Data,
    out: str | Path,
    *,
    images: str | Path | None = None,
    preset: str | None = None,
    config: str | Path | None = None,
    device: str | torch.device = "auto",
    cache: str | Path | None = None,
    resume: bool = False,
    init: str | Path | None = None,
    overwrite: bool = False,
    **changes: Any,
) -> Run:
    """Train a captioner into the folder `out`. Any setting can be given by name, as in epochs=3."""
    run = Run(out)
    if resume and overwrite:
        raise CaptionError("--resume goes on with a run and --overwrite discards it. Give one of them.")
    resolve(preset, config, changes)  # a mistake in the settings is told before any slow work
    dataset = open_data(data, images)
    with ranks.joined(pick_device(device)) as device, run.locked():
        last = _checkpoint(run, resume, overwrite)
        source = read_checkpoint(find_model(init)) if init and last is None else None
        base = stored_settings(last) if last else inherited_settings(source) if source else None
        settings = resolve(preset, config, changes, base)
        if last is not None and _finished(last, settings, run):
            return run

        model = restore_model(last, settings) if last else None
        encoder = (model.encoder if model else new_encoder(settings, source)).to(device)
        if settings.encoder == "small-cnn" and not settings.finetune and source is None:
            warn("small-cnn has no pretrained weights: give --finetune 3 to train it.")
        encoder.unfreeze(settings.finetune)
        training, validation = _readable(dataset, settings, encoder, cache)
        tokeniser = model.vocabulary.tokeniser if model else settings.tokeniser
        if tokeniser == "auto":
            tokeniser = choose_tokeniser(text for example in training for text in example.captions)
        corpus = Corpus.of(training, tokeniser, settings.max_words)
        progress = Progress(**last.facts["progress"]) if last else Progress(corpus.fingerprint())
        if progress.data != corpus.fingerprint():
            raise CaptionError(
                f"{run.folder} was trained on other images or captions than {dataset.source}. "
                "Resume it with its own data, or start a new run from it with --init."
            )
        model = (model or new_model(settings, encoder, corpus, tokeniser, source)).to(device)
        log.info(
            f"Training on {len(corpus.examples):,} images, {sum(map(len, corpus.words)):,} captions and "
            f"{len(model.vocabulary.words):,} words; validating on {len(validation):,} images; device {device}."
        )
        paths = [example.path for example in (*corpus.examples, *validation)]
        features: Features = LiveFeatures(encoder, paths)
        if not settings.finetune:
            features = CachedFeatures(encoder, paths, cache).fill()
        if overwrite and ranks.rank() == 0:  # only now that the new run is sure to start
            for path in run.files:
                path.unlink(missing_ok=True)
            shutil.rmtree(run.events, ignore_errors=True)
        Trainer(model, corpus, validation, features, run, progress).train(last.part(STATE) if last else None)
    return run


def _checkpoint(run: Run, resume: bool, overwrite: bool) -> Checkpoint | None:
    """The state to go on from, if any. Nothing in the folder is replaced unasked."""
    present = [path.name for path in run.files if path.exists()]
    resumable = ranks.gather(run.last.exists())[0]
    if resume and resumable:
        last = read_checkpoint(run.last)
        if "progress" not in last.facts:
            raise damaged(run.last, "it holds no training state")
        return last
    if present and not overwrite:
        remedy = (
            "Go on with --resume"
            if resumable
            else f"Without {run.last.name} it cannot be resumed: use --init"
        )
        raise CaptionError(
            f"{run.folder} already holds {', '.join(present)}. {remedy}, choose another --out, "
            "or replace it with --overwrite."
        )
    if resume:
        log.info(f"{run.folder} has no checkpoint yet, so training starts from the beginning.")
    return None


def _finished(last: Checkpoint, settings: Settings, run: Run) -> bool:
    """Whether a run has nothing left to do. Settings that would make it another run are refused."""
    before, progress = asdict(stored_settings(last)), Progress(**last.facts["progress"])
    for name, value in asdict(settings).items():
        if value != before[name] and name not in MAY_CHANGE:
            raise CaptionError(
                f"{run.folder} was started with {flag(name)} {before[name]}, and cannot resume with {value}. "
                "Leave that setting out, or start a new run from it with --init."
            )
    epochs = (settings.epochs, settings.scst_epochs)[progress.phase]
    if phase_goes_on(progress, epochs, settings.patience) or (progress.phase == 0 and settings.scst_epochs):
        return False
    if ranks.rank() == 0:
        run.write_records(stored_settings(last), progress.history)
    more = "--patience" if progress.validated < epochs else ("--epochs", "--scst-epochs")[progress.phase]
    warn(
        f"{run.folder} has finished, after {len(progress.history)} epochs. Raise {more} to train it further."
    )
    return True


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
