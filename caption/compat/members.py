"""The earlier members and arguments of classes and functions that are still there, by module."""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from inspect import unwrap
from operator import attrgetter
from typing import Any, TypeVar

from caption.errors import CaptionError, warn

PATCHES: dict[str, Callable[[Any], None]] = {}


def _patches(module: str) -> Callable:
    return lambda patch: PATCHES.setdefault(module, patch)


def renamed(function: Callable, **names: str) -> Callable:
    """The function, taking the earlier names of these keywords too."""

    @functools.wraps(function, updated=())
    def call(*placed: Any, **named: Any) -> Any:
        earlier = {new: named.pop(old) for old, new in names.items() if old in named}
        return function(*placed, **named | earlier)

    call.renamed = names  # type: ignore[attr-defined]
    return call


def _alias(owner: Any, **names: str) -> None:
    for old, new in names.items():
        setattr(owner, old, property(attrgetter(new)))


def _fields(owner: Any, **names: str) -> None:
    _alias(owner, **names)
    owner.__init__ = renamed(owner.__init__, **names)


PATCHES["model.attention.hard"] = lambda module: _fields(module.LossInputs, seen="attention", done="progress")
PATCHES["model.batches"] = lambda module: _fields(module.Captions, going="mask")
PATCHES["model.loss"] = lambda module: _fields(module.LossOutputs, seen="attention")
PATCHES["model.hypothesis"] = lambda module: _fields(module.Trail, seen="attention")
PATCHES["inference.prediction"] = lambda module: _fields(module.Prediction, taught="outputs")
PATCHES["config.presets"] = lambda module: module.PRESETS.update({"hard-matched": module.PRESETS["hard"]})
_RECIPE = attrgetter("version", "data_digest", "init_digest", "encoder_digest")
PATCHES["inference.origin"] = lambda module: setattr(module.Origin, "recipe", lambda self: _RECIPE(self))
PATCHES["render.grounding"] = lambda module: setattr(module, "Table", module.MeasureTable)
PATCHES["config.registry"] = lambda module: vars(module).update(Table=module.Registry, Kind=TypeVar("Kind"))


@_patches("inference.captioner")
def _captioner(module: Any) -> None:
    module.Captioner.ops, module.Captioner.follow = module.Captioner.backend, module.Captioner.forced_decode


@_patches("training.mix")
def _mix(module: Any) -> None:
    module.DataMix.brought = module.DataMix.precomputed
    module.DataMix.of = staticmethod(renamed(module.DataMix.of, brought="precomputed"))


@_patches("model.backend")
def _backend(module: Any) -> None:
    """A backend had each equation as a method."""

    def method(address: str) -> Callable:
        return lambda self, *placed, **named: unwrap(pkgutil.resolve_name(address))(*placed, **named)

    homes = {"product": "annotations", "additive": "attention.soft", "cross_entropy": "loss"}
    for name, home in (homes | {"lstm": "decoders.recurrent", "log_softmax": "decoders.base"}).items():
        setattr(module.Backend, name, method(f"caption.model.{home}:{name}"))
    module.Backend.linear = lambda self, layer, inputs: layer(inputs).to(layer.weight.dtype)


@_patches("model.state")
def _state(module: Any) -> None:
    """A Memory carried a backend as its fifth field."""
    init, backend = module.Memory.__init__, import_module("caption.model.backend").backend
    module.Memory.ops = property(lambda _: backend())
    module.Memory.__init__ = lambda *placed, ops=None, **named: init(*placed[:5], *placed[6:], **named)


@_patches("model.decoders.recurrent")
def _recurrent(module: Any) -> None:
    owner, base = module.Recurrent, import_module("caption.model.decoders.base")
    start, owner.output_layers = owner.start, owner.logits

    def any_start(self: Any, annotations: Any, ops: Any = None, mode: str = "", sampled: Any = None) -> Any:
        memory, state = start(self, module.Annotations.of(annotations).to(self.embedding.weight.dtype))
        return replace(memory, mode=mode or memory.mode, sampled=sampled), state

    def any_logits(self: Any, output: Any, ops: Any = None, dropout: bool = True) -> Any:
        if dropout:
            return self.output_layers(output)
        with base.evaluating(self):
            return self.output_layers(output)

    owner.start, owner.logits = any_start, any_logits


@_patches("features.backbones")
def _backbones(module: Any) -> None:
    module.SmallCNN.__init__.__defaults__ = (module.Group(),)


@_patches("features.pretrained")
def _pretrained(module: Any) -> None:
    def fetching(init: Callable) -> Callable:
        return lambda self, settings, fetch=None, **named: init(
            self, settings if fetch is None else settings.updated({"pretrained": fetch}), **named
        )

    for owner in (module.TimmBackbone, module.HubBackbone):
        owner.__init__ = fetching(owner.__init__)


@_patches("model.search")
def _search(module: Any) -> None:
    plain = module.search

    def search(decoder: Any, annotations: Any, settings: Any, ops: Any = None, **named: Any) -> Any:
        with (ops or module.backend()).active():
            return plain(decoder, annotations, settings, **named)

    module.search = search


@_patches("fast.deferred")
def _deferred(module: Any) -> None:
    """A subclass may still override `settle`."""
    module.DeferredGradient.settle = lambda self: self.shared_gradients()
    module.DeferredGradient.shared_gradients = lambda self: self.settle()


@_patches("config.request")
def _request(module: Any) -> None:
    """Without the aligned decoder, `best` means what it did in 0.1.0: the recipe that is now `dinov2`."""
    owner, resolve = module.Request, module.Request.resolve

    def for_decoder(self: Any, decoder: str) -> Any:
        earlier = self.preset == "best" and self.recipe and decoder != "aligned"
        return replace(self, recipe=module.PRESETS["dinov2"]) if earlier else self

    def either(self: Any, base: Any = None, *, init: bool = False, begun: str | None = None) -> Any:
        request = for_decoder(self, base.decoder) if init or begun is not None else self
        try:
            return resolve(request, base, init=init, begun=begun)
        except CaptionError as error:
            if for_decoder(request, "") == request:
                raise
            settings = resolve(for_decoder(request, ""), base, init=init, begun=begun)
            warn(f"{error} So --preset best stands for dinov2 here, as it did in 0.1.0.")
            return settings

    def only(keep: Callable[[str], bool]) -> Callable:
        """The preset becomes a list of changes, so that it states nothing else."""
        return lambda self: replace(
            self, recipe={}, chosen={key: one for key, one in self.recipe.items() if keep(key)} | self.chosen
        )

    owner.resolve, owner.over, owner.for_decoder = either, either, for_decoder
    owner.started, owner.resumed = (
        only(lambda key: key not in module.SHAPE),
        only(module.MECHANISMS.__contains__),
    )
