"""Each process's device, under torchrun or alone."""

import contextlib
import os
from collections.abc import Iterator

import torch

from caption.base import ranks
from caption.errors import CaptionError
from caption.model.devices import pick_device


@contextlib.contextmanager
def joined(name: str | torch.device) -> Iterator[torch.device]:
    """Choose a device, touching no other, and join the other processes if there are any."""
    with ranks.joined(pick_device(_own(str(name))) if ranks.launched() else pick_device(name)) as device:
        yield device


def _own(name: str) -> str:
    if name == "mps":
        raise CaptionError(
            "Processes cannot share work on --device mps. Give --device cpu, or do without torchrun."
        )
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if name not in ("auto", "cuda"):
        raise CaptionError(
            f"Under torchrun each process takes a GPU of its own, so give --device cuda, not {name}."
        )
    processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if processes > gpus:
        raise CaptionError(
            f"torchrun started {processes} processes on a machine with {gpus} GPUs. "
            "Lower --nproc-per-node, or give --device cpu."
        )
    return f"{name}:{os.environ['LOCAL_RANK']}"
