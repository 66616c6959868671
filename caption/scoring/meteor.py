"""METEOR 1.5 for English, by the Java program that the `meteor` extra installs."""

import importlib.util
import math
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from caption.errors import CaptionError

START_SECONDS = 120.0  # the time limit is this, plus SECONDS_PER_IMAGE for each image
SECONDS_PER_IMAGE = 0.05
_COMMON = frozenset(("a", "an", "the", "of", "in", "on", "at", "to", "with", "and", "is", "are", "this"))
_SHARED = ("a", "an", "in")  # with other languages, so they count half
_JAVA_OPTIONS = ("-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8")


def meteor_score(
    candidates: Sequence[Sequence[str]],
    references: Sequence[Sequence[Sequence[str]]],
    time_limit: float | None = None,
) -> float:
    """The corpus score of tokenised captions, times 100. A CaptionError says why it cannot be had."""
    jar = _find_jar()
    java = shutil.which("java")
    if java is None:
        raise CaptionError("It needs Java, and there is no `java` on the PATH. Install a Java runtime.")
    if time_limit is None:
        time_limit = START_SECONDS + SECONDS_PER_IMAGE * len(candidates)
    requests = [
        " ||| ".join(["SCORE", *map(_field, group), _field(candidate)])
        for candidate, group in zip(candidates, references, strict=True)
    ]
    command = [java, *_JAVA_OPTIONS, "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
    try:
        return 100 * _run(command, requests, time_limit)
    except OSError as error:
        raise CaptionError(f"Cannot run {java}: {error}. Check that `java -version` works.") from error


def meteor_installed() -> bool:
    return importlib.util.find_spec("pycocoevalcap") is not None


def meteor_wanted(asked: bool | None, tokeniser: str, references: Sequence[Sequence[str]]) -> bool:
    """Unless it is asked for or against: where it is installed, for English that is split into words."""
    return (
        meteor_installed() and tokeniser in ("word", "nltk") and is_english(references)
        if asked is None
        else asked
    )


def is_english(references: Sequence[Sequence[str]]) -> bool:
    """By how much of the text is the commonest words of English captions: a third, against a few percent.

    A handful of ASCII words is too few to tell by, and passes.
    """
    words = " ".join(text for own in references[:1000] for text in own).lower().split()
    common = sum(word in _COMMON for word in words) - sum(word in _SHARED for word in words) / 2
    return common >= 0.1 * len(words) or (len(words) < 30 and "".join(words).isascii())


def _find_jar() -> Path:
    package = importlib.util.find_spec("pycocoevalcap")
    for folder in (package and package.submodule_search_locations) or ():
        if (jar := Path(folder, "meteor", "meteor-1.5.jar")).is_file():
            return jar
    raise CaptionError("It needs the `meteor` extra. Install that, or run: pip install pycocoevalcap")


def _field(words: Sequence[str]) -> str:
    """The words on one line, without the protocol's separator."""
    return " ".join(" ".join(words).replace("|||", " ").split())


def _run(command: list[str], requests: list[str], time_limit: float) -> float:
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        scores: list[float] = []
        # On a thread, so that the limit holds even if a child of `java` keeps the pipes open.
        talk = threading.Thread(target=_converse, args=(process, requests, scores), daemon=True)
        try:
            talk.start()
            talk.join(time_limit)
            late = talk.is_alive()
        finally:
            process.kill()
            process.wait()
        if late:
            raise CaptionError(
                f"Java gave no score within {time_limit:g} seconds. "
                "Check that `java -version` works, and try again when the machine is less busy."
            )
        if not scores:
            log.seek(0)
            said = " ".join(log.read(300).decode(errors="replace").split()) or "no message"
            raise CaptionError(
                f"Java gave no score ({said}). Check that `java -version` works and 2 GB of memory are free."
            )
        return scores[0]


def _converse(process: "subprocess.Popen[bytes]", requests: list[str], scores: list[float]) -> None:
    """Ask for each image's statistics, then for the score of them all, which goes into `scores`."""
    assert process.stdin and process.stdout
    try:
        with process.stdin as questions, process.stdout as answers:

            def ask(line: str) -> str:
                questions.write(line.encode(errors="replace") + b"\n")
                questions.flush()
                return answers.readline().decode().strip()

            last = ask(" ||| ".join(["EVAL", *map(ask, requests)]))
            for _ in requests:  # a line for each image comes before the corpus's
                last = answers.readline().decode()
            if math.isfinite(score := float(last)):
                scores.append(score)
    except (OSError, ValueError):
        pass  # the caller reports what Java wrote to its log
