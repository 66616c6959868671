"""The three products that a decoder's step is made of, written plainly and tuned."""

from caption.model.ops.plain import PLAIN, Ops
from caption.model.ops.tuned import TunedOps

__all__ = ["PLAIN", "Ops", "TunedOps"]
