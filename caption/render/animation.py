"""An animated GIF of a caption's attention, a word a frame."""

import io
import math
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from caption.base import atomic
from caption.base.maps import Maps
from caption.errors import CaptionError
from caption.render.fonts import lettering
from caption.render.frames import frames, note, photograph

SIDE, NARROWEST, FOOTER, MARGIN = 480, 340, 64, 10  # pixels
WORD_MS, LAST_MS = 700, 1800


def save_gif(maps: Maps, path: Path | str) -> None:
    """Write a looping GIF with one frame per word; an empty caption gives the plain photograph."""
    path = Path(path)
    if path.suffix.lower() != ".gif":
        raise CaptionError(f"Cannot save an animation as {path.name!r}. End the name in .gif.")
    count = len(maps.words)
    photo = photograph(maps, round(SIDE * min(1, math.sqrt(100 / max(1, count)))))  # bounds the memory
    pictures = [
        _labelled(frame, word, note(maps), index / max(1, count))
        for index, (frame, word) in enumerate(zip(frames(maps, photo), maps.words, strict=True), 1)
    ] or [_labelled(photo, "(empty caption)", note(maps), 0)]
    durations = [WORD_MS] * (len(pictures) - 1) + [LAST_MS]
    buffer = io.BytesIO()
    pictures[0].save(buffer, "GIF", save_all=True, append_images=pictures[1:], duration=durations, loop=0)
    atomic.write_bytes(path, buffer.getvalue())


def _labelled(frame: Image.Image, word: str, remark: str, progress: float) -> Image.Image:
    width, top = max(frame.width, NARROWEST), frame.height
    picture = Image.new("RGB", (width, top + FOOTER), "white")
    picture.paste(frame, ((width - frame.width) // 2, 0))
    draw = ImageDraw.Draw(picture)
    # The bar's area grows with every word. Pillow would merge the frames of a repeated word otherwise.
    filled, remainder = divmod(round(progress * width * 4), 4)
    for row in range(4):
        if length := filled + (row < remainder):
            draw.line((0, top + row, length - 1, top + row), fill=(0, 114, 178))
    _write(draw, word, width, top + 34, 22, "#111111")
    _write(draw, remark, width, top + 55, 11, "#5b6470")
    return picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)


def _write(draw: ImageDraw.ImageDraw, text: str, width: int, baseline: int, size: int, colour: str) -> None:
    text, file = lettering(text[:200])
    font = ImageFont.truetype(file, size)
    excess = font.getlength(text) / (width - 2 * MARGIN)
    if excess > 1:
        font = ImageFont.truetype(file, max(8, int(size / excess)))
    draw.text((MARGIN, baseline), text, fill=colour, font=font, anchor="ls")
