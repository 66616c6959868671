"""The phases of training, in the order in which they run. Each starts from the best weights so far."""

from collections.abc import Callable
from dataclasses import dataclass

from caption.config.settings import Settings
from caption.inference.captioner import Captioner
from caption.training.corpus import Corpus
from caption.training.objective import Likelihood, Objective
from caption.training.run import Progress
from caption.training.selfcritical import SelfCritical


@dataclass(frozen=True)
class Phase:
    epochs: str  # the name of the setting
    learning_rate: str  # likewise
    objective: Callable[[Captioner, Corpus], Objective]
    stream: int  # keeps its random draws apart from the other phases'


PHASES = {
    "likelihood": Phase("epochs", "learning_rate", lambda model, _: Likelihood(model), 0),
    "self-critical": Phase(
        "scst_epochs", "scst_learning_rate", lambda model, corpus: SelfCritical(model, corpus.words), 1
    ),
}


def phases_left(progress: Progress, settings: Settings) -> list[str]:
    """The present phase and those after it, less any of no epochs."""
    names = list(PHASES)
    return [name for name in names[names.index(progress.phase) :] if getattr(settings, PHASES[name].epochs)]


def phase_goes_on(progress: Progress, epochs: int, patience: int) -> bool:
    return progress.validated < epochs and not (patience and progress.stale >= patience)
