"""Choosing a device, and the precision that is fast on it."""

import contextlib
import re
from collections.abc import Iterator

import torch

from caption.errors import CaptionError
from caption.model.kernels.private import has_cpu_bfloat16


def pick_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:200]
        raise CaptionError(f"Cannot use --device {name}: {cause}. Try auto, cpu, cuda or mps.") from error
    return device


@contextlib.contextmanager
def enough_memory(sizes: str) -> Iterator[None]:
    """Turn memory running out, on any device, into a short message. `sizes` names what the user can lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "out of memory|allocate memory|not enough memory", str(error)
        ):
            raise
        cause = str(error).partition(". ")[0].rpartition("DefaultCPUAllocator: ")[2][:120]
        raise CaptionError(f"Memory ran out{f' ({cause})' if cause else ''}. Lower {sizes}.") from error


def uses_bfloat16(device: torch.device, precision: str) -> bool:
    """Only with native instructions: emulated bfloat16 is hundreds of times slower than float32."""
    if precision != "auto":
        return False
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and has_cpu_bfloat16()


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager:
    if uses_bfloat16(device, precision):
        # A weight cast in a pass without gradients would be reused, and get none: pytorch/pytorch#112583.
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    return contextlib.nullcontext()
