"""Finding a mechanism by name, and adding one from outside the package."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TypeVar

from caption.errors import CaptionError, unknown
from caption.model.scores import SCORES, Score
from caption.model.windows import WINDOWS, Window

Kind = TypeVar("Kind")
Class = TypeVar("Class", bound=type)


def register(name: str) -> Callable[[Class], Class]:
    """A class decorator that makes a Score or a Window available under `name`."""

    def add(mechanism: Class) -> Class:
        if not issubclass(mechanism, Score | Window):
            raise CaptionError(f"{mechanism.__name__} must be a subclass of caption.Score or caption.Window.")
        table: dict = SCORES if issubclass(mechanism, Score) else WINDOWS
        if name in table and table[name].__module__.startswith("caption."):
            raise CaptionError(f"The name {name!r} belongs to a built-in mechanism. Choose another.")
        table[name] = mechanism
        return mechanism

    return add


def look_up(kind: str, name: str, table: dict[str, Kind]) -> Kind:
    """An entry of `table`. For a new name, the installed `caption.plugins` entry points get to register."""
    if name not in table:
        for plugin in entry_points(group="caption.plugins"):
            plugin.load()
    if name not in table:
        raise unknown(kind, name, table)
    return table[name]
