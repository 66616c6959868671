"""All that serves the names of earlier releases. Nothing else in the package refers to it, once it is installed.

names.py says where each module and name went, and members.py gives classes back their earlier members. The other
files hold functions whose work is now done in another way.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from caption.compat.members import PATCHES
from caption.compat.names import GONE, KEPT, RENAMED


def install() -> None:
    sys.meta_path.insert(0, Finder())
    _complete(sys.modules["caption"])


def forwarded(module: str, name: str) -> Any:
    """The `__getattr__` of a released module, for the names that it no longer defines."""
    short = module.partition(".")[2]
    folders = vars(sys.modules[module]).get("__path__")
    if f"{short}.{name}".lstrip(".") in GONE or (folders and PathFinder.find_spec(name, folders)):
        return import_module(f"{module}.{name}")
    homes = (import_module(f"caption.{home}") for home in (GONE | KEPT).get(short, "").split())
    if name == "__all__" and short in GONE:
        return [key for home in homes for key in vars(home) if not key.startswith("_")]
    if RENAMED.get(name) in vars(sys.modules[module]):
        return getattr(sys.modules[module], RENAMED[name])
    for home in () if name.startswith("_") else homes:
        for spelling in (name, RENAMED.get(name, name)):
            if hasattr(home, spelling):
                return getattr(home, spelling)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _complete(module: ModuleType, execute: Callable[[ModuleType], None] = lambda _: None) -> None:
    execute(module)
    own = vars(module).get("__getattr__")

    def look_up(name: str) -> Any:
        return own(name) if own and name in module.__all__ else forwarded(module.__name__, name)

    module.__getattr__ = look_up  # type: ignore[method-assign]
    if patch := PATCHES.get(module.__name__.partition(".")[2]):
        patch(module)


class Finder:
    """Makes up the modules that are gone, and adds their earlier names to the others as they are imported."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, short = name.partition(".")
        if package == "caption" and short in GONE:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        spec: Any = PathFinder.find_spec(name, path) if package == "caption" and short else None
        if spec and spec.loader:
            spec.loader, execute = copy.copy(spec.loader), spec.loader.exec_module
            spec.loader.exec_module = lambda module: _complete(module, execute)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """A module that moved whole is the very same module at both paths."""
        short = module.__name__.partition(".")[2]
        if " " in GONE[short] or any(other.startswith(f"{short}.") for other in GONE):
            module.__getattr__ = partial(forwarded, module.__name__)  # type: ignore[method-assign]
        else:
            sys.modules[module.__name__] = import_module(f"caption.{GONE[short]}")
