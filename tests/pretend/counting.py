"""Kernel launches and host synchronisations, counted from the operations that torch dispatches on CUDA tensors."""

import threading
import traceback
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FREE = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
    "unsafe_split",
}
FREE |= {"_has_compatible_shallow_copy_type", "is_same_size", "is_pinned", "record_stream"}
READING = {
    "_local_scalar_dense",
    "nonzero",
    "_unique2",
    "unique_dim",
    "masked_select",
    "equal",
    "is_nonzero",
    "allclose",
}


def waits(operation, arguments, named):
    """Whether the host has to wait for the device in this operation."""
    name, tensors = operation.overloadpacket.__name__, tensors_in(arguments)
    if name == "_to_copy":
        target = torch.device(named.get("device") or tensors[0].device)
        return target.type != tensors[0].device.type and not named.get("non_blocking")
    if name == "copy_":
        return tensors[0].is_cuda != tensors[-1].is_cuda and arguments[2:] != (True,)
    if not any(one.is_cuda for one in tensors):
        return False
    if name in ("index", "index_put", "index_put_"):
        filled = name != "index" and tensors[-1].dim() == 0  # becomes masked_fill
        return any(one.is_cpu or (one.dtype == torch.bool and not filled) for one in tensors_in(arguments[1]))
    return name in READING


def tensors_in(value):
    return [one for one in tree_leaves(value) if isinstance(one, torch.Tensor)]


def place():
    """The innermost line of the package that is running."""
    frames = (frame for frame in reversed(traceback.extract_stack()) if "/caption/" in frame.filename)
    return next(
        (f"{frame.filename.rpartition('/caption/')[2]}:{frame.lineno}" for frame in frames), "elsewhere"
    )


class Count(TorchDispatchMode):
    """One operation is one launch, though a few, such as cuDNN's LSTM, start several kernels. Views are free."""

    local = threading.local()

    def __init__(self):
        super().__init__()
        self.launches, self.syncs = Counter(), Counter()

    def __enter__(self):
        Count.local.active = self
        return super().__enter__()

    def __exit__(self, *failure):
        Count.local.active = None
        return super().__exit__(*failure)

    @staticmethod
    def note(name, sync=False):
        """For what does not pass through the dispatcher."""
        if active := getattr(Count.local, "active", None):
            (active.syncs if sync else active.launches)[name] += 1

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        result, name = operation(*arguments, **named or {}), operation.overloadpacket.__name__
        if waits(operation, arguments, named or {}):
            self.syncs[f"{place()} {name}"] += 1
        elif any(one.is_cuda for one in tensors_in((arguments, result))) and not (
            operation.is_view or name in FREE
        ):
            self.launches[name] += 1
        return result
