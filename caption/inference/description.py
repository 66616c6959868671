"""What captioning an image returns."""

from dataclasses import dataclass
from pathlib import Path

from caption.base.maps import Maps


@dataclass(frozen=True, eq=False, repr=False)
class Description(Maps):
    log_prob: float = 0.0  # of the words and the end token, given where the model looked
    alternatives: tuple["Description", ...] = ()  # the rest of the n best

    def save(self, path: str | Path) -> None:
        """The overlay as .png, .pdf or .svg, or the animation as .gif."""
        from caption.render.animation import save_gif
        from caption.render.overlay import save_overlay

        (save_gif if Path(path).suffix.lower() == ".gif" else save_overlay)(self, Path(path))

    def _repr_png_(self) -> bytes:
        from caption.render.overlay import overlay_png

        return overlay_png(self)

    def __repr__(self) -> str:
        return f"Description({self.text!r}, mode={self.mode!r}{', cut off' if self.cut_off else ''})"
