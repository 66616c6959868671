"""One word's attention painted on the photograph. The gallery's script paints the same picture."""

import numpy as np
from PIL import Image, ImageDraw

from caption.base.maps import WHOLE, Box, Maps
from caption.data.images import load_image
from caption.errors import CaptionError

SHADE = 0.3  # the brightness left where there is no attention
GLOW = 0.2  # the white added at the peak, so that attention shows on a black ground too
MARK = (255, 214, 10)
PATH = (80, 220, 255)


def photograph(maps: Maps, side: int, enlarge: bool = True) -> Image.Image:
    """The upright photograph in its own proportions, its longer side `side` pixels."""
    image = load_image(maps.image, at_least=side)
    scale = side / max(image.size)
    if scale >= 1 and not enlarge:
        return image
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3.0)


def check(maps: Maps) -> None:
    """Refuse maps that do not pair each word with a grid."""
    arrays = {"attention": maps.attention, "used": maps.used, "boxes": maps.boxes}
    for name, array in arrays.items():
        if array is not None and maps.words and (array.ndim != 3 or len(array) != len(maps.words)):
            raise CaptionError(
                f"Cannot draw {len(maps.words)} words from `{name}` of shape {array.shape}. "
                "Give an array of three dimensions with one entry per word."
            )


def note(maps: Maps) -> str:
    """How attention was decoded, and whether the caption is whole."""
    kind = "glimpses" if maps.boxes is not None else "hard attention" if maps.hard else "attention"
    ending = "; cut off at the length limit" if maps.cut_off else ""
    return f"{kind} decoded by {maps.mode}{ending}"


def relative_weights(maps: Maps) -> np.ndarray:
    """[T, R, C] each word's weights as fractions of its own peak."""
    weights = np.nan_to_num(np.asarray(maps.attention, np.float32), nan=0, posinf=0).clip(min=0)
    return weights / np.maximum(weights.max(axis=(1, 2), keepdims=True), 1e-30)


def word_boxes(maps: Maps) -> np.ndarray | None:
    """[T, boxes, 4] each word's chosen cell or glimpse, in the view; None where attention is an average."""
    if maps.boxes is not None:
        boxes = np.nan_to_num(np.asarray(maps.boxes, np.float64))
        return boxes.clip(-4, 5)
    if not maps.hard:
        return None
    _, rows, columns = maps.used.shape
    row, column = np.divmod(maps.used.reshape(-1, rows * columns).argmax(axis=1), columns)
    return (np.stack([column, row, column + 1, row + 1], axis=1) / [columns, rows, columns, rows])[:, None]


def frames(maps: Maps, photo: Image.Image) -> list[Image.Image]:
    """`photo` once per word, lit where that word looked."""
    check(maps)
    if not maps.words:
        return []
    view = _pixels(maps.view, (0, 0, *photo.size))
    boxes = word_boxes(maps)
    if boxes is None:
        result = [_lit(photo, _smooth(grid, view), view) for grid in relative_weights(maps)]
    else:
        result = [_lit(photo, _stepped(own, view), view) for own in boxes]
    line = max(1, round(max(photo.size) / 160))
    for word, frame in enumerate(result):
        draw = ImageDraw.Draw(frame)
        if tuple(maps.view) != WHOLE:
            draw.rectangle(_inside(view), outline=(170, 170, 170))
        if boxes is not None:
            if maps.boxes is not None:
                _draw_path(draw, [_pixels(box, view) for box in boxes[: word + 1, 0]], line)
            for scale, box in enumerate(boxes[word]):
                width = max(1, line // 2) if scale else line
                draw.rectangle(_inside(_pixels(box, view)), outline=MARK, width=width)
    return result


Pixels = tuple[int, int, int, int]


def _pixels(box: Box, within: Pixels) -> Pixels:
    """Where `box`, in fractions of `within`, lies; at least one pixel each way."""
    x, y, width, height = within[0], within[1], within[2] - within[0], within[3] - within[1]
    left, top = round(x + box[0] * width), round(y + box[1] * height)
    return left, top, max(left + 1, round(x + box[2] * width)), max(top + 1, round(y + box[3] * height))


def _inside(box: Pixels) -> Pixels:
    return box[0], box[1], box[2] - 1, box[3] - 1


def _smooth(grid: np.ndarray, view: Pixels) -> np.ndarray:
    size = view[2] - view[0], view[3] - view[1]
    return np.asarray(Image.fromarray(grid).resize(size, Image.Resampling.BICUBIC)).clip(0, 1)


def _stepped(boxes: np.ndarray, view: Pixels) -> np.ndarray:
    width, height = view[2] - view[0], view[3] - view[1]
    light = np.zeros((height, width), np.float32)
    for box in boxes:
        left, top, right, bottom = (max(0, edge) for edge in _pixels(box, (0, 0, width, height)))
        light[top:bottom, left:right] += 1 / len(boxes)
    return light.clip(0, 1)


def _lit(photo: Image.Image, light: np.ndarray, view: Pixels) -> Image.Image:
    mask = Image.new("L", photo.size)
    mask.paste(Image.fromarray((light * 255).round().astype(np.uint8)), view[:2])
    bright = photo.point([round(v + GLOW * (255 - v)) for v in range(256)] * 3)
    return Image.composite(bright, photo.point([round(v * SHADE) for v in range(256)] * 3), mask)


def _draw_path(draw: ImageDraw.ImageDraw, boxes: list[Pixels], line: int) -> None:
    centres = [((left + right) / 2, (top + bottom) / 2) for left, top, right, bottom in boxes]
    if len(centres) > 1:
        draw.line(centres, fill=PATH, width=max(1, line - 1), joint="curve")
    for index, (x, y) in enumerate(centres, 1):
        radius, colour = (2 * line, MARK) if index == len(centres) else (1.2 * line, PATH)
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
