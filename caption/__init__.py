"""Image captioning with attention: Show, Attend and Tell, and its family.

Names are imported when first used, so that `import caption` and `caption --help` need no torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from caption import aliases

__version__ = "0.2.0"

if TYPE_CHECKING:
    from caption.config.options import Group as Group
    from caption.config.options import setting as setting
    from caption.config.parts import DecoderOptions as DecoderOptions
    from caption.config.parts import EntropyOptions as EntropyOptions
    from caption.config.presets import PRESETS as PRESETS
    from caption.config.registry import register as register
    from caption.config.settings import Settings as Settings
    from caption.data.read import read_dataset as read_dataset
    from caption.data.scenes import generate_scenes as generate_scenes
    from caption.errors import CaptionError as CaptionError
    from caption.errors import CaptionWarning as CaptionWarning
    from caption.inference.captioner import Captioner as Captioner
    from caption.inference.description import Description as Description
    from caption.inference.ensemble import Ensemble as Ensemble
    from caption.inference.saved import load as load
    from caption.model.annotations import Annotations as Annotations
    from caption.model.attention.estimator import Estimator as Estimator
    from caption.model.attention.readouts import Readout as Readout
    from caption.model.attention.scores import Score as Score
    from caption.model.attention.windows import Window as Window
    from caption.model.decoders.base import Decoder as Decoder
    from caption.model.encoders.backbones import Backbone as Backbone
    from caption.model.kernels import Linear as Linear
    from caption.model.records import Glimpse as Glimpse
    from caption.model.records import Memory as Memory
    from caption.model.records import State as State
    from caption.scoring.metrics import score_captions as score_captions
    from caption.tasks.compare import compare as compare
    from caption.tasks.create import create as create
    from caption.tasks.demo import SCENE_SETTINGS as SCENE_SETTINGS
    from caption.tasks.demo import demo as demo
    from caption.tasks.describe import describe as describe
    from caption.tasks.evaluate import evaluate as evaluate
    from caption.tasks.figure import figure as figure
    from caption.tasks.score import score as score
    from caption.tasks.study import study as study
    from caption.tasks.train import train as train

_HOMES = {
    "errors": ("CaptionError", "CaptionWarning"),
    "config.options": ("Group", "setting"),
    "config.parts": ("DecoderOptions", "EntropyOptions"),
    "config.presets": ("PRESETS",),
    "config.registry": ("register",),
    "config.settings": ("Settings",),
    "data.read": ("read_dataset",),
    "data.scenes": ("generate_scenes",),
    "inference.captioner": ("Captioner",),
    "inference.description": ("Description",),
    "inference.ensemble": ("Ensemble",),
    "inference.saved": ("load",),
    "model.annotations": ("Annotations",),
    "model.attention.estimator": ("Estimator",),
    "model.attention.readouts": ("Readout",),
    "model.attention.scores": ("Score",),
    "model.attention.windows": ("Window",),
    "model.decoders.base": ("Decoder",),
    "model.encoders.backbones": ("Backbone",),
    "model.kernels": ("Linear",),
    "model.records": ("Glimpse", "Memory", "State"),
    "scoring.metrics": ("score_captions",),
    "tasks.compare": ("compare",),
    "tasks.create": ("create",),
    "tasks.demo": ("SCENE_SETTINGS", "demo"),
    "tasks.describe": ("describe",),
    "tasks.evaluate": ("evaluate",),
    "tasks.figure": ("figure",),
    "tasks.score": ("score",),
    "tasks.study": ("study",),
    "tasks.train": ("train",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)

sys.meta_path.insert(0, aliases.Finder())

if not TYPE_CHECKING:  # so that a type checker reports a name that does not exist

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"caption.{home}"), name)
        if name in aliases.MOVED:
            return import_module(f"caption.{name}")
        raise AttributeError(f"module 'caption' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
