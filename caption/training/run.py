"""The folder of a run, which one process at a time may write."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from caption import ranks
from caption.atomic import remove_leftovers, write_text
from caption.config import Settings
from caption.errors import CaptionError
from caption.model.saved import BEST
from caption.textfile import parse_json, read_text

History = list[dict[str, Any]]


@dataclass
class Progress:
    """How far a run has come. With the weights and the optimiser, it is all that resuming needs."""

    data: str  # the corpus's fingerprint
    phase: int = 0  # 0: likelihood; 1: self-critical
    step: int = 0  # within the phase
    validated: int = 0  # epochs of the phase that have been scored
    best: float | None = None
    stale: int = 0  # epochs since the best
    seconds: float = 0.0  # of training and validation so far
    sums: dict[str, list[float]] = field(default_factory=dict)  # this epoch's measures: sum, count
    history: History = field(default_factory=list)


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.best, self.last = self.folder / BEST, self.folder / "last.safetensors"
        self.settings, self.metrics = self.folder / "settings.json", self.folder / "metrics.jsonl"
        self.curves, self.events = self.folder / "curves.png", self.folder / "tensorboard"
        self.files = (self.best, self.last, self.settings, self.metrics, self.curves)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies, so a kill leaves nothing to clean up."""
        if ranks.rank() > 0:
            yield
            return
        lock = FileLock(self.folder / ".lock", timeout=0)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise CaptionError(
                f"Another process is training in {self.folder}. Wait, or change --out."
            ) from error
        except OSError as error:
            raise CaptionError(f"Cannot write to --out {self.folder}: {error.strerror}.") from error
        try:
            for path in self.files:
                remove_leftovers(path)
            yield
        finally:
            lock.release()

    def write_records(self, settings: Settings, history: History) -> None:
        write_text(self.settings, json.dumps(asdict(settings), indent=2) + "\n")
        write_text(self.metrics, "".join(json.dumps(epoch) + "\n" for epoch in history))

    def history(self) -> History:
        if not self.metrics.is_file() or not self.metrics.stat().st_size:
            return []
        lines = read_text(self.metrics).splitlines()
        return [parse_json(line, str(self.metrics)) for line in lines if line.strip()]
