"""Named recipes, and how they combine with a settings file and flags. Each lists what differs from `soft`."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from caption.config import Settings, chosen
from caption.errors import CaptionError
from caption.textfile import parse_json, read_text

PAPER: dict[str, Any] = {
    "encoder": "vgg19.tv_in1k",
    "stage": 4,
    "fit": "crop",
    "annotation_size": 0,
    "embedding_size": 512,
    "hidden_size": 1800,
    "attention_size": 512,
    "dropout": 0.5,
    "label_smoothing": 0.0,
    "min_count": 1,
    "batch_size": 13,  # with five captions an image, the nearest to 64 captions
    "optimiser": "rmsprop",
    "learning_rate": 1e-4,
    "schedule": "constant",
    "warmup": 0.0,
    "weight_decay": 0.0,
    "average": 0.0,
    "length_penalty": 0.0,
    "epochs": 100,
    "patience": 10,
    "select": "bleu4",
}

PRESETS: dict[str, dict[str, Any]] = {
    "soft": {"readout": "soft"},
    "hard": {
        "readout": "hard",
        "reward": "word",
        "control": "expectation",
        "reward_weight": 1.0,
        "entropy_weight": 0.0,
        "expectation": 1.0,
        "anneal": True,
        "dropout": 0.25,
        "epochs": 8,
    },
    "best": {
        "encoder": "facebook/dinov2-base",
        "image_size": 196,
        "grid": 7,
        "encoder_precision": "auto",
        "scst_epochs": 4,
    },
    "paper-soft": {**PAPER, "readout": "soft", "coverage": 0.33},
    "paper-hard": {**PAPER, "readout": "hard", "gate": False, "coverage": 0.0},
    "luong-dot": {"decoder": "luong", "score": "dot"},
    "luong-general": {"decoder": "luong", "score": "general"},
    "luong-concat": {"decoder": "luong", "score": "concat"},
    "local-m": {"decoder": "luong", "score": "general", "window": "local-m"},
    "local-p": {"decoder": "luong", "score": "general", "window": "local-p"},
    "glimpse": {
        "readout": "glimpse",
        "reward": "word",
        "control": "expectation",
        "baseline": "learned",
        "expectation": 0.0,
        "reward_weight": 1.0,
    },
    "none": {"readout": "none"},
}


def read_settings(path: str | Path) -> dict[str, Any]:
    """A JSON object or a TOML table of settings, such as a run's settings.json."""
    path = Path(path)
    text = read_text(path)
    if text.lstrip().startswith(("{", "[")) and path.suffix.lower() != ".toml":
        values = parse_json(text, str(path))
    else:
        try:
            values = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise CaptionError(
                f"{path} is neither JSON nor TOML: {error}. Write lines like: epochs = 8"
            ) from error
    if not isinstance(values, dict) or not text.strip():
        raise CaptionError(f'{path} must hold one object of settings, such as {{"epochs": 8}}.')
    named = {key.strip().lower().replace("-", "_"): value for key, value in values.items()}
    if len(named) < len(values):
        raise CaptionError(f"{path} gives one setting twice, spelt in two ways. Keep one.")
    return named


def resolve(
    preset: str | None = None,
    config: str | Path | None = None,
    changes: Mapping[str, Any] | None = None,
    base: Settings | None = None,
) -> Settings:
    """`base` (the defaults), then the preset, then the file, then `changes`."""
    written = read_settings(config) if config else {}
    in_file = written.pop("preset", None)
    preset = preset or in_file
    recipe = {} if preset is None else PRESETS[chosen("preset", preset, PRESETS)]
    try:
        return (base or Settings()).updated({**recipe, **written, **(changes or {})})
    except CaptionError as error:
        if config:
            raise CaptionError(f"{error} (Settings were read from {config}.)") from error
        raise
