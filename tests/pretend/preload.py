"""The environment of a process in which `pretend.cuda` can work."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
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


def pretend_without_a_gpu():
    """For a script: go on with a real GPU, or else start again with a pretend one. Returns whether it is pretend."""
    import torch

    if "CAPTION_PRETEND_CUDA" in os.environ:
        from pretend import cuda

        cuda.install()
        return True
    if torch.cuda.is_available():
        return False
    if reason := obstacle():
        sys.exit(f"torch finds no CUDA device, and {reason}.")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=environment(folder)).returncode)
