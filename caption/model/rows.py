"""Which image each row of a batch reads. N rows (captions, samples or beams) share B images."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """Each image has `width` slots, and each row sits in one of its image's."""

    slot: Tensor  # [N], distinct, below images * width
    images: int
    width: int
    dense: bool = False  # whether row n is in slot n and no slot is empty, so that nothing need be moved

    def __len__(self) -> int:
        return len(self.slot)

    @cached_property
    def image(self) -> Tensor:
        return self.slot // self.width

    def first(self, count: int) -> "Rows":
        return Rows(self.slot[:count], self.images, self.width)

    def spread(self, values: Tensor) -> Tensor:
        """[N, ...] to [B, width, ...], with zeros in the empty slots."""
        if not self.dense:
            slots = values.new_zeros(self.images * self.width, *values.shape[1:])
            values = slots.index_copy_(0, self.slot, values)
        return values.unflatten(0, (self.images, self.width))

    def collect(self, slots: Tensor) -> Tensor:
        """[B, width, ...] to [N, ...]."""
        return slots.flatten(0, 1) if self.dense else slots.flatten(0, 1).index_select(0, self.slot)
