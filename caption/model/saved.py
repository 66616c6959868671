"""A Captioner to and from its saved form."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from caption.config import Settings
from caption.data.vocabulary import Vocabulary
from caption.devices import pick_device
from caption.errors import CaptionError
from caption.model.captioner import Captioner
from caption.model.checkpoint import Checkpoint, damaged, read_checkpoint, write_checkpoint
from caption.model.encoder import Encoder

BUNDLED = Path(__file__).parents[1] / "bundled"
DEFAULT_MODEL = "flickr8k-soft"
BEST = "best.safetensors"


def model_parts(model: Captioner) -> tuple[dict[str, Any], dict[str, Tensor]]:
    facts = {
        "settings": asdict(model.settings),
        "words": model.vocabulary.words,
        "tokeniser": model.vocabulary.tokeniser,
        "pixel_statistics": model.encoder.statistics,
    }
    tensors = model.decoder.state_dict(prefix="decoder.")
    if not model.encoder.backbone.fetched:
        tensors |= model.encoder.state_dict(prefix="encoder.")
    return facts, tensors


def save_model(model: Captioner, path: Path, half: bool = False) -> None:
    facts, tensors = model_parts(model)
    if half:
        tensors = {name: one.half() if name.startswith("decoder.") else one for name, one in tensors.items()}
    write_checkpoint(path, facts, tensors)


def stored_settings(saved: Checkpoint) -> Settings:
    try:
        return Settings().updated(saved.facts["settings"])
    except (KeyError, TypeError) as error:
        raise damaged(saved.path, "it has no settings") from error
    except CaptionError as error:
        raise CaptionError(f"{saved.path} may come from a later release of caption: {error}") from error


def stored_vocabulary(saved: Checkpoint) -> Vocabulary:
    return Vocabulary(tuple(saved.facts["words"]), saved.facts["tokeniser"])


def stored_encoder(saved: Checkpoint, settings: Settings) -> Encoder:
    weights = saved.part("encoder.")
    encoder = Encoder(settings, fetch=not weights)
    if weights:
        encoder.load_state_dict(weights)
    encoder.normalise_with(*saved.facts["pixel_statistics"])
    return encoder


def restore_model(saved: Checkpoint, settings: Settings | None = None) -> Captioner:
    settings = settings or stored_settings(saved)
    try:
        model = Captioner(settings, stored_vocabulary(saved), stored_encoder(saved, settings))
        model.decoder.load_state_dict(saved.part("decoder."))
    except (KeyError, TypeError, RuntimeError) as error:
        raise damaged(saved.path, " ".join(str(error).split())) from error
    return model.eval()


def find_model(name: str | Path) -> Path:
    """The file behind a run's folder, a saved model's path, or a bundled model's name."""
    path = Path(name).expanduser()
    bundled = {file.stem: file for file in sorted(BUNDLED.glob("*.safetensors"))}
    if path.is_file():
        return path
    if (path / BEST).is_file():
        return path / BEST
    if str(name) in bundled:
        return bundled[str(name)]
    if path.is_dir():
        raise CaptionError(f"{path} holds no {BEST}. Give the folder of a run that has finished an epoch.")
    raise CaptionError(
        f"There is no model {name}. Give a run's folder, a saved model, or a bundled one ({', '.join(bundled)})."
    )


def load(model: str | Path = DEFAULT_MODEL, device: str | torch.device = "auto") -> Captioner:
    """Open a run's best weights, a saved model, or a bundled one."""
    return restore_model(read_checkpoint(find_model(model))).to(pick_device(device))
