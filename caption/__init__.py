"""Image captioning with attention: Show, Attend and Tell, and its family.

Names are imported when first used, so that `import caption` and `caption --help` need no torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": ("CaptionError", "CaptionWarning"),
    "config": ("Settings",),
    "presets": ("PRESETS",),
    "data.read": ("read_dataset",),
    "data.scenes": ("generate_scenes",),
    "model.captioner": ("Captioner",),
    "model.description": ("Description",),
    "model.registry": ("register",),
    "model.saved": ("load",),
    "model.scores": ("Score",),
    "model.windows": ("Window",),
    "scoring.metrics": ("score_captions",),
    "tasks.compare": ("compare",),
    "tasks.demo": ("demo", "SCENE_SETTINGS"),
    "tasks.describe": ("describe",),
    "tasks.evaluate": ("evaluate",),
    "tasks.score": ("score",),
    "tasks.train": ("train",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"caption.{home}"), name)
    raise AttributeError(f"module 'caption' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
