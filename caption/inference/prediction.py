"""What a Captioner's forward pass returns. N captions, in the order given; T steps; V words; L locations."""

from torch import Tensor

from caption.model.captions import Captions
from caption.model.loss import Taught


class Prediction:
    """Each caption takes a step for every word and one for its end. After that come zeros."""

    def __init__(self, taught: Taught, captions: Captions, given: int) -> None:
        self.loss = taught.loss  # all that `caption train` descends, averaged over captions
        self._taught, self._captions = taught, captions
        self._rows = captions.order.argsort()[
            :: len(captions.order) // given
        ]  # one of each caption's samples

    def _padded(self, values: Tensor) -> Tensor:
        return self._captions.padded(values).transpose(0, 1)[self._rows]

    @property
    def log_probs(self) -> Tensor:
        """[N, T, V]"""
        return self._padded(self._taught.log_probs)

    @property
    def targets(self) -> Tensor:
        """[N, T], the true words' ids."""
        return self._padded(self._captions.targets)

    @property
    def mask(self) -> Tensor:
        """[N, T], true at the real steps."""
        return self.targets > 0

    @property
    def attention(self) -> Tensor:
        """[N, T, L]"""
        return self._padded(self._taught.seen.weights)
