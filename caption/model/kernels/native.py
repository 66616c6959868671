"""The C kernel of the additive score, built on first need where there is a compiler.

The build takes a fraction of a second, so it is not cached: it always suits the processor it runs on.
"""

import ctypes
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

SOURCE = Path(__file__).with_name("additive.c")
FLAGS = (  # the first set that the compiler accepts is used
    ["-march=native", "-fopenmp", "-mprefer-vector-width=512"],
    ["-march=native", "-fopenmp"],
    ["-fopenmp-simd"],
)


@cache
def library() -> ctypes.CDLL | None:
    compiler = shutil.which("cc")
    if compiler is None or os.name != "posix" or os.environ.get("CAPTION_NO_COMPILER"):
        return None
    for flags in FLAGS:
        try:
            with tempfile.TemporaryDirectory() as folder:
                built = Path(folder, "additive.so")
                command = [compiler, "-O2", "-shared", "-fPIC", *flags, str(SOURCE), "-o", str(built)]
                subprocess.run(command, check=True, capture_output=True, timeout=30, start_new_session=True)
                return ctypes.CDLL(str(built))
        except (OSError, subprocess.SubprocessError):
            continue
    return None


def call(name: str, image: Tensor, keys: Tensor, *tensors: Tensor) -> None:
    images, locations, width = keys.shape
    arrays = (image, keys, *tensors)
    assert all(array.is_contiguous() for array in arrays)
    pointers = [ctypes.c_void_p(array.data_ptr()) for array in arrays]
    getattr(library(), name)(torch.get_num_threads(), images, len(image), locations, width, *pointers)
