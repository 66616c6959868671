"""Every call of torch that is not public. Each is tried against its public equal before it is relied on."""

from collections.abc import Callable, Sequence
from functools import cache, wraps

import torch
from torch import Tensor
from torch.nn import functional


def _self_check(check: Callable[[], bool]) -> Callable[[], bool]:
    @cache
    @wraps(check)
    def passed() -> bool:
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return check()
        except (AttributeError, RuntimeError, TypeError):
            return False

    return passed


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


@_self_check
def has_onednn() -> bool:
    weight = torch.arange(32, dtype=torch.float32, device="cpu").view(4, 8)
    exact = functional.linear(weight, weight, weight[0, :4])
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and all(
        torch.equal(onednn_linear(weight, one, weight[0, :4]), exact)
        for one in (weight, onednn_pack(weight, 4))
    )


@_self_check
def has_cpu_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


@_self_check
def _has_foreach() -> bool:
    target = torch.zeros(1, device="cpu")
    torch._foreach_copy_([target], [target + 2])
    torch._foreach_lerp_([target], [target + 4], 0.25)
    return target.item() == 3


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if _has_foreach():
        torch._foreach_copy_(list(targets), list(sources))
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def lerp_each(targets: Sequence[Tensor], ends: Sequence[Tensor], share: float) -> None:
    if _has_foreach():
        torch._foreach_lerp_(list(targets), list(ends), share)
        return
    for target, end in zip(targets, ends, strict=True):
        target.lerp_(end, share)
