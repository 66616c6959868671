"""No run is lost, and a resumed one ends as an unbroken one does."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import TINY, assert_same_weights, weights

import caption
from caption import CaptionError, CaptionWarning
from caption.errors import Interrupted
from caption.training import monitor
from caption.training.run import Run
from caption.training.stepper import Stepper

RECIPES = {
    "soft": {},
    "hard": {"preset": "hard", "average": 0.9, "anneal": True},
    "marginal": {"preset": "marginal", "feed": "posterior"},
    "glimpse": {"preset": "glimpse", "optimiser": "rmsprop"},
    "finetune": {"finetune": 2, "scheduled_sampling": 0.3},
    "self-critical": {"epochs": 1, "scst_epochs": 2, "average": 0.9},
}


def before_step(monkeypatch, number, action):
    calls, step = [], Stepper.__call__

    def call(self, *arguments):
        calls.append(1)
        if len(calls) == number:
            action(self)
        return step(self, *arguments)

    monkeypatch.setattr(Stepper, "__call__", call)


def fake_scores(monkeypatch, values):
    values = iter(values)
    monkeypatch.setattr(monitor, "score_captions", lambda *_: {"cider": float(next(values)), "bleu4": 0.0})


@pytest.mark.parametrize(
    ("name", "number", "sent"),
    list(zip(RECIPES, [6, 8] * 3, [signal.SIGTERM, signal.SIGINT] * 3, strict=True)),
)
def test_a_signal_saves_and_resuming_gives_the_same_weights(
    name, number, sent, scenes, tmp_path, monkeypatch
):
    settings = TINY | RECIPES[name]
    whole = caption.train(scenes, tmp_path / "whole", **settings)
    before_step(monkeypatch, number, lambda _: signal.raise_signal(sent))
    with pytest.raises(Interrupted, match="--resume"):
        caption.train(scenes, tmp_path / "broken", **settings)
    broken = caption.train(scenes, tmp_path / "broken", resume=True, device="cpu")
    assert_same_weights(whole.folder, broken.folder)
    assert [epoch["val_cider"] for epoch in whole.history()] == [
        epoch["val_cider"] for epoch in broken.history()
    ]


def test_seeds_decide_the_weights_and_the_baseline_is_saved(scenes, runs, tmp_path):
    caption.train(scenes, tmp_path, preset="hard", seed=1, **TINY)
    name = "decoder.vocabulary.weight"
    assert not torch.equal(weights(tmp_path)[name], weights(runs["hard"])[name])
    assert weights(tmp_path)["training/estimator/average"] != 0


def test_a_run_is_never_overwritten_unasked(scenes, runs, tmp_path):
    run = shutil.copytree(runs["soft"], tmp_path / "run")
    with pytest.raises(CaptionError, match="--resume.*--overwrite"):
        caption.train(scenes, run, **TINY)
    with pytest.raises(CaptionError, match="min-count"):
        caption.train(scenes, run, overwrite=True, **TINY | {"min_count": 10**6})
    with pytest.raises(CaptionError, match="--dropout"):
        caption.train(scenes, run, resume=True, dropout=0.01)
    with pytest.warns(CaptionWarning, match="has finished.*--epochs"):
        caption.train(scenes, run, resume=True)
    other = caption.generate_scenes(tmp_path / "other", 22, 6, 6, seed=1)
    with pytest.raises(CaptionError, match="other images or captions"):
        caption.train(other, run, resume=True, epochs=3)
    assert_same_weights(run, runs["soft"])
    assert len(caption.train(scenes, run, overwrite=True, **TINY | {"epochs": 1}).history()) == 1
    (run / "last.safetensors").unlink()
    with pytest.raises(CaptionError, match="cannot be resumed"):
        caption.train(scenes, run, resume=True, **TINY)


def test_two_processes_cannot_write_one_run(scenes, tmp_path):
    with Run(tmp_path).locked(), pytest.raises(CaptionError, match="Another process"):
        caption.train(scenes, tmp_path, **TINY)


def test_the_best_survives_a_resume_and_training_stops_early(scenes, tmp_path, monkeypatch):
    fake_scores(monkeypatch, [1, 5, 4, 3])
    caption.train(scenes, tmp_path, **TINY)
    best = (tmp_path / "best.safetensors").read_bytes()
    run = caption.train(scenes, tmp_path, resume=True, epochs=9, patience=2)
    assert [epoch["best"] for epoch in run.history()] == [True, True, False, False]
    assert run.best.read_bytes() == best
    with pytest.warns(CaptionWarning, match="--patience"):
        caption.train(scenes, tmp_path, resume=True)


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(scenes, runs, tmp_path, monkeypatch):
    before_step(monkeypatch, 9, lambda step: step.objective.model.decoder.deep.bias.data.fill_(torch.nan))
    with pytest.raises(CaptionError, match="not finite.*last good checkpoint"):
        caption.train(scenes, tmp_path, checkpoint_minutes=0, **TINY)
    assert weights(tmp_path)["training/optimiser/model.decoder.deep.bias/step"] == 8  # saved midway
    caption.train(scenes, tmp_path, resume=True)
    assert_same_weights(tmp_path, runs["soft"])


def test_a_full_disk_leaves_the_last_good_checkpoint(scenes, runs, tmp_path, monkeypatch):
    def full(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        before_step(patch, 9, lambda _: patch.setattr(Path, "write_bytes", full))
        with pytest.raises(CaptionError, match="No space left"):
            caption.train(scenes, tmp_path, **TINY)
    assert not list(tmp_path.glob(".*.tmp"))
    caption.train(scenes, tmp_path, resume=True)
    assert_same_weights(tmp_path, runs["soft"])


@pytest.mark.parametrize("name", ["soft", "hard"])
def test_validation_agrees_with_evaluation(name, scenes, runs):
    best = [epoch for epoch in Run(runs[name]).history() if epoch["best"]][-1]
    result = caption.evaluate(runs[name], scenes, split="val", meteor=False, device="cpu")
    assert result.scores == {key: best[f"val_{key}"] for key in result.scores}
    assert best["mode"] == result.conditions["mode"] == {"soft": "expectation", "hard": "argmax"}[name]


def test_tensorboard_and_the_curves(scenes, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = caption.train(scenes, tmp_path, preset="hard", **TINY | {"monitor": True})
    events = EventAccumulator(str(run.events)).Reload()
    for name in ("loss", "val_cider", "baseline", "reward", "entropy", "movement", "gradient_variance"):
        assert [one.value for one in events.Scalars(name)] == pytest.approx(
            [one[name] for one in run.history()]
        )
    assert len(events.Images("overlay/0")) == 2
    assert run.curves.read_bytes().startswith(b"\x89PNG")
    assert json.loads(run.settings.read_text())["readout"] == "hard"


def test_warnings_of_collapse(recwarn):
    monitor.warn_of_collapse(list("abcdefghijkl"), 0.3, attends=True)
    monitor.warn_of_collapse(list("abcdefghijkl"), 0.0, attends=False)
    assert not recwarn
    monitor.warn_of_collapse(["a dog"] * 19 + ["a cat"], 0.001, attends=True)
    assert ["the same" in str(recwarn[0].message), "stopped moving" in str(recwarn[1].message)] == [
        True,
        True,
    ]
