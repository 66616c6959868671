"""The environment of a process in which `pretend.cuda` can work."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path


def obstacle():
    import torch

    if sys.platform != "linux" or not shutil.which("cc"):
        return "pretend CUDA needs Linux and a C compiler"
    if not torch.backends.cuda.is_built() or not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        return f"pretend CUDA needs a recent CUDA build of torch, not {importlib.metadata.version('torch')}"
    return "there is a real GPU: run `make gpu-check`" if torch.cuda.is_available() else ""


def environment(folder):
    library = Path(folder, "no_accelerator.so")
    subprocess.run(
        ["cc", "-shared", "-fPIC", Path(__file__).with_name("no_accelerator.c"), "-o", library], check=True
    )
    return os.environ | {"LD_PRELOAD": str(library), "CAPTION_PRETEND_CUDA": "1"}
