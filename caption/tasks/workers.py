"""Training runs side by side, each in a process of its own, so that one's failure is not the others'.

Run as a module, this is such a process. It reads its job from standard input, and stops when that closes.
"""

import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from caption.config.plugins import PREFIX, load_plugin
from caption.config.registry import added_parts
from caption.errors import CaptionError, CaptionWarning, Interrupted, warn
from caption.tasks.train import train

log = logging.getLogger(__name__)
Job = dict[str, Any]  # the arguments of `train`
BYTES_A_JOB = 3e9
WARNING, ERROR = "warning: ", "error: "


def devices(device: str, jobs: int | None, runs: int) -> list[str]:
    """One for each run at once. It depends on the machine and the plan alone, since threads change results."""
    if jobs is not None and jobs < 1:
        raise CaptionError(f"--jobs must be at least 1, not {jobs}.")
    gpus = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    places = [f"{device}:{number}" for number in range(gpus)] or [device]
    on_cpu = device == "cpu" or (device == "auto" and not gpus and not torch.backends.mps.is_available())
    fitting = min(torch.get_num_threads(), int(psutil.virtual_memory().total // BYTES_A_JOB))
    count = max(1, min(runs, jobs or (fitting if on_cpu else len(places))))
    if count > 1 and _plugins() is None:
        log.info(
            "Parts that this script or notebook defines exist in no other process, so runs go one at a time."
        )
        count = 1
    return [places[number % len(places)] for number in range(count)]


def _plugins() -> list[str] | None:
    modules = dict.fromkeys(part.__module__ for part in added_parts().values())
    if "__main__" in modules:
        return None
    return [str(sys.modules[name].__file__) if name.startswith(PREFIX) else name for name in modules]


def train_all(jobs: dict[str, Job], places: Sequence[str]) -> dict[str, str]:
    """Returns the cause of each failure, by the job's name."""
    if len(places) == 1:
        return {name: cause for name, job in jobs.items() if (cause := _here(name, job, places[0]))}
    return {name: cause for name, cause in zip(jobs, _apart(jobs, places), strict=True) if cause}


def _here(name: str, job: Job, device: str) -> str:
    log.info(f"Training {name}")
    try:
        train(**job, device=device)
    except Interrupted as stop:
        raise Interrupted("Stopped, and saved. Run the same command to go on.") from stop
    except Exception as error:  # a plugin's fault, too, must not lose the other runs
        return str(error) if isinstance(error, CaptionError) else repr(error)
    return ""


def _apart(jobs: dict[str, Job], places: Sequence[str]) -> list[str]:
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for place in places:
        free.put(place)
    threads, running, stopped = max(1, torch.get_num_threads() // len(places)), [], threading.Event()
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    environment = os.environ | {
        "OMP_NUM_THREADS": str(threads),
        "PYTHONPATH": paths,
        "PYTHONIOENCODING": "utf-8",
    }

    def work(name: str) -> str:
        device, last = free.get(), ""
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([sys.executable, "-P", "-m", __name__], env=environment, **pipes) as process:
            assert process.stdin and process.stdout
            running.append(process.stdin)
            pickle.dump((_plugins(), jobs[name] | {"device": device}), process.stdin)
            (process.stdin.close if stopped.is_set() else process.stdin.flush)()
            for raw in process.stdout:
                last = raw.decode(errors="replace").rstrip()
                if last.startswith(WARNING):
                    warn(last.removeprefix(WARNING))
                else:
                    log.info(f"{name}: {last}")
            code = process.wait()
        free.put(device)
        return (
            "" if not code else last.removeprefix(ERROR) if code > 0 else f"it was killed by signal {-code}"
        )

    pool = ThreadPoolExecutor(len(places))
    try:
        return list(pool.map(work, jobs))
    finally:
        stopped.set()
        for pipe in running:
            pipe.close()
        pool.shutdown(cancel_futures=True)


def _serve() -> int:
    plugins, job = pickle.load(sys.stdin.buffer)  # from the process that started this one

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        signal.raise_signal(signal.SIGTERM)  # the study is over, perhaps killed: save and stop

    threading.Thread(target=watch, daemon=True).start()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("caption").setLevel(logging.INFO)
    warnings.simplefilter("once", CaptionWarning)
    warnings.showwarning = lambda message, *_: print(WARNING + " ".join(str(message).split()), flush=True)  # type: ignore[assignment]
    try:
        for plugin in plugins:
            load_plugin(plugin)
        train(**job)
    except (CaptionError, OSError, KeyboardInterrupt) as error:
        print(ERROR + " ".join(str(error).split()), flush=True)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_serve())
