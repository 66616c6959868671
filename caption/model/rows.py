"""Which image each row of a batch reads. N rows (captions, samples or beams) share B images."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """Each image has `width` slots, and each row sits in one of its image's."""

    slot: Tensor  # [N], distinct, below images * width
    images: int
    width: int

    def __len__(self) -> int:
        return len(self.slot)

    @property
    def image(self) -> Tensor:
        return self.slot // self.width

    def first(self, count: int) -> "Rows":
        return Rows(self.slot[:count], self.images, self.width)

    def spread(self, values: Tensor) -> Tensor:
        """[N, ...] to [B, width, ...], with zeros in the empty slots."""
        slots = values.new_zeros(self.images * self.width, *values.shape[1:])
        return slots.index_copy_(0, self.slot, values).unflatten(0, (self.images, self.width))

    def collect(self, slots: Tensor) -> Tensor:
        """[B, width, ...] to [N, ...]."""
        return slots.flatten(0, 1).index_select(0, self.slot)
