"""The model that a command was given: one, or several as an ensemble."""

from collections.abc import Sequence
from pathlib import Path

import torch

from caption.errors import CaptionError
from caption.inference.captioner import Captioner
from caption.inference.ensemble import Ensemble
from caption.inference.saved import load

Model = str | Path | Captioner
Models = Model | Sequence[Model]


def listed(models: Models) -> list[Model]:
    return [models] if isinstance(models, str | Path | Captioner) else list(models)


def open_model(
    models: Models,
    device: str | torch.device,
    ensemble: bool = False,
    map_layer: int | None = None,
    map_heads: str | None = None,
) -> Captioner:
    given = listed(models)
    if len(given) != 1 and not ensemble:
        raise CaptionError(
            f"{len(given)} models were given. Give one, add --ensemble to let them caption together, "
            "or set them side by side with `caption compare`."
        )
    opened = [
        (one if isinstance(one, Captioner) else load(one, device)).showing(map_layer, map_heads)
        for one in given
    ]
    return Ensemble(opened) if ensemble else opened[0]
