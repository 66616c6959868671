"""The products that a decoder's step is made of, written plainly and tuned."""

from caption.model.kernels.plain import PLAIN, Linear, Ops, current
from caption.model.kernels.tuned import TunedOps

__all__ = ["PLAIN", "Linear", "Ops", "TunedOps", "current"]
