"""Choosing a device, and the precision that is fast on it."""

import contextlib

import torch

from caption.errors import CaptionError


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


def uses_bfloat16(device: torch.device, precision: str) -> bool:
    """Only with native instructions: emulated bfloat16 is hundreds of times slower than float32."""
    if precision != "auto":
        return False
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and native()


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager:
    if uses_bfloat16(device, precision):
        return torch.autocast(device.type, torch.bfloat16)
    return contextlib.nullcontext()
