"""Named recipes, and how they combine with a settings file and flags. Each lists what differs from `soft`."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from caption.base.textfile import parse_json, read_text
from caption.config.formats import completed, record_version
from caption.config.options import chosen, flag
from caption.config.registry import MECHANISMS, decoding_parts
from caption.config.settings import Settings
from caption.errors import CaptionError, warn

AS_PUBLISHED: dict[str, Any] = {"direct": False, "mean_feeding": False}  # a decoder's own paper's equations
LUONG: dict[str, Any] = {**AS_PUBLISHED, "decoder": "luong"}
LARGE: dict[str, Any] = {  # twice the widths, with the paper's deep output
    **AS_PUBLISHED,
    **{"embedding_size": 256, "hidden_size": 512, "attention_size": 256, "annotation_size": 256},
    **{"dropout": 0.35, "epochs": 6, "batch_size": 24, "learning_rate": 2e-3, "feature_rate": 1.0},
}
PAPER: dict[str, Any] = {
    **AS_PUBLISHED,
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
    "feature_rate": 1.0,
    "schedule": "constant",
    "warmup": 0.0,
    "weight_decay": 0.0,
    "average": 0.0,
    "length_penalty": 0.0,
    "epochs": 100,
    "patience": 10,
    "select": "bleu4",
}

HARD: dict[str, Any] = {
    "readout": "hard",
    "reward": "word",
    "control": "expectation",
    "reward_weight": 1.0,
    "entropy_weight": 0.0,
    "expectation": 1.0,
    "anneal": True,
}
MARGINAL: dict[str, Any] = {
    "decoder": "luong",
    "score": "general",
    "readout": "hard",
    "estimator": "marginal",
    "entropy_weight": 0.0,
    "mode": "auto",
}
ALIGNED: dict[str, Any] = {
    **MARGINAL,
    **{"encoder": "google/siglip-base-patch16-224", "decoder": "aligned", "feed": "nothing"},
    **{"annotation_size": 192, "smoothing": 0.07, "entropy_weight": 0.05, "min_count": 3, "no_repeat": 2},
}
SHAPE = ("embedding_size", "hidden_size", "attention_size", "annotation_size", *AS_PUBLISHED)

PRESETS: dict[str, dict[str, Any]] = {
    "soft": {"readout": "soft"},
    "hard": {**LARGE, **HARD, "dropout": 0.25, "epochs": 8},
    "hard-matched": HARD,
    "best": {**ALIGNED, "epochs": 5, "scst_epochs": 3, "scst_learning_rate": 3e-4},
    "general": {**ALIGNED, "epochs": 4},
    "dinov2": {
        **LARGE,
        "encoder": "facebook/dinov2-base",
        "image_size": 196,
        "grid": 7,
        "encoder_precision": "auto",
        "scst_epochs": 4,
    },
    "paper-soft": {**PAPER, "readout": "soft", "coverage": 0.33},
    "paper-hard": {**PAPER, "readout": "hard", "gate": False, "coverage": 0.0},
    "luong-dot": {**LUONG, "score": "dot"},
    "luong-general": {**LUONG, "score": "general"},
    "luong-concat": {**LUONG, "score": "concat"},
    "local-m": {**LUONG, "score": "general", "window": "local-m"},
    "local-p": {**LUONG, "score": "general", "window": "local-p"},
    "glimpse": {
        "readout": "glimpse",
        "reward": "word",
        "control": "expectation",
        "baseline": "learned",
        "expectation": 0.0,
        "reward_weight": 1.0,
    },
    "marginal": MARGINAL,
    "marginal-parallel": {**MARGINAL, "feed": "nothing"},
    "none": {"readout": "none"},
    "up-down": {"decoder": "up-down", "direct": False},
    "adaptive": {"decoder": "adaptive", "direct": False},
    "transformer": {
        "decoder": "transformer",
        "learning_rate": 1e-3,
        "warmup": 0.1,
        "feature_rate": 1.0,
        "dropout": 0.1,
    },
    "sparsemax": {"window": "sparsemax"},
    "entmax": {"window": "entmax"},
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
    return Request.of(preset, config, changes).over(base or Settings())


@dataclass(frozen=True)
class Request:
    """The settings that a user asked for, by where they came from."""

    preset: str  # its name, if any
    recipe: dict[str, Any]
    recorded: dict[str, Any]  # from a run's settings.json, which lists them all
    chosen: dict[str, Any]  # from any other file, and from flags
    config: str | Path | None = None

    @staticmethod
    def of(preset: str | None, config: str | Path | None, changes: Mapping[str, Any] | None) -> "Request":
        written = read_settings(config) if config else {}
        in_file = written.pop("preset", None)
        name = "" if (preset or in_file) is None else chosen("preset", preset or in_file, PRESETS)
        recipe, changes, recorded = PRESETS.get(name, {}), dict(changes or {}), {}
        if version := record_version(written, Settings.names()):
            recorded, written = completed(written, version), {}
            recipe = recipe if preset else {}
        clashes = [
            key
            for key in recipe
            if preset and key not in changes and written.get(key, recipe[key]) != recipe[key]
        ]
        if clashes:
            listing = ", ".join(f"{flag(key)} {written[key]}, not {recipe[key]}" for key in clashes)
            warn(f"{config} outranks --preset {name}: {listing}.")
        return Request(name, recipe, recorded, written | changes, config)

    def over(self, base: Settings) -> Settings:
        """A name that is not registered, or parts that do not go together, are refused here, before any slow work."""
        try:
            settings = base.updated(self.recorded | self.recipe | self.chosen)
            for kind, table in MECHANISMS.items():
                if getattr(settings, kind) not in table:
                    table.chosen(settings)
            for part in decoding_parts(settings):
                part.check(settings)
        except CaptionError as error:
            if (earlier := self.for_decoder("")) != self:
                settings = earlier.over(base)
                warn(f"{error} So --preset best stands for dinov2 here, as it did in 0.1.0.")
                return settings
            if self.config:
                raise CaptionError(f"{error} (Settings were read from {self.config}.)") from error
            raise
        return settings

    def for_decoder(self, decoder: str) -> "Request":
        """Without the aligned decoder, `best` means what it did in 0.1.0: the recipe that is now `dinov2`."""
        earlier = self.preset == "best" and self.recipe and decoder != "aligned"
        return replace(self, recipe=PRESETS["dinov2"]) if earlier else self

    def started(self) -> "Request":
        """For a run that starts from a model, whose shape a preset leaves as it is."""
        return replace(self, recipe={key: value for key, value in self.recipe.items() if key not in SHAPE})

    def resumed(self) -> "Request":
        """For a run that goes on. It keeps its recipe as it was when it started, in whatever release."""
        return replace(self, recipe={key: value for key, value in self.recipe.items() if key in MECHANISMS})
