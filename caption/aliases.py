"""Modules that have moved, importable where a release had them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module, with the one or several that now hold its names.
MOVED: dict[str, tuple[str, ...]] = {
    "atomic": ("base.atomic",),
    "config": ("config.settings", "config.options"),
    "devices": ("model.devices",),
    "limits": ("base.limits",),
    "maps": ("base.maps",),
    "presets": ("config.presets",),
    "ranks": ("base.ranks",),
    "textfile": ("base.textfile",),
    "tokenisers": ("text.tokenisers",),
    "treebank": ("text.treebank",),
    "cli.commands": ("cli.parser",),
    "data.cache": ("features.cache", "base.cache"),
    "data.coco_words": ("data.regions.coco_words",),
    "data.corpus": ("training.corpus",),
    "data.prefetch": ("base.prefetch",),
    "data.region_coco": ("data.regions.coco",),
    "data.region_entities": ("data.regions.entities",),
    "data.region_masks": ("data.regions.masks",),
    "data.region_scenes": ("data.regions.scenes",),
    "data.vectors": ("text.vectors",),
    "data.vocabulary": ("text.vocabulary",),
    "model.backbones": ("model.encoders.backbones", "model.encoders.pretrained", "released"),
    "model.captioner": ("inference.captioner",),
    "model.checkpoint": ("inference.checkpoint",),
    "model.decoders": (
        *("model.decoders.base", "model.decoders.bahdanau", "model.decoders.luong"),
        *("config.registry", "released"),
    ),
    "model.decoding": ("inference.decoding",),
    "model.description": ("inference.description",),
    "model.encoder": ("features.encoder",),
    "model.features": ("features.extraction",),
    "model.forcing": ("model.captions", "released"),
    "model.ops": ("model.kernels",),
    **{
        f"model.ops.{name}": (f"model.kernels.{name}",)
        for name in ("additive", "deferred", "matrices", "native", "plain", "tuned")
    },
    "model.readouts": ("model.attention.readouts", "model.attention.hard", "model.attention.estimator"),
    "model.registry": ("config.registry",),
    "model.saved": ("inference.saved",),
    "model.scores": ("model.attention.scores", "config.registry"),
    "model.sensor": ("model.attention.sensor",),
    "model.windows": ("model.attention.windows", "config.registry"),
    "training.batches": ("model.batches",),
    "training.likelihood": ("released",),
    "training.reinforce": ("model.attention.hard",),
}


def forwarded(module: str, name: str) -> Any:
    """The `__getattr__` of a released module whose names now lie in several."""
    for home in () if name.startswith("__") else MOVED[module.removeprefix("caption.")]:
        if hasattr(found := import_module(f"caption.{home}"), name):
            return getattr(found, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class Finder:
    """A module that moved whole is the very same module at both paths."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        old = name.removeprefix("caption.")
        # Where a module has become a package of the same name, that package forwards its names.
        moved = old != name and old in MOVED and not MOVED[old][0].startswith(f"{old}.")
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__
        home, *others = MOVED[old.removeprefix("caption.")]
        if others:
            module.__getattr__ = lambda name: forwarded(old, name)  # type: ignore[method-assign]
        else:
            sys.modules[old] = import_module(f"caption.{home}")
