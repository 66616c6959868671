"""Finding an installed font that has a text's glyphs."""

import functools
import unicodedata
from pathlib import Path

import matplotlib
from matplotlib import font_manager, ft2font

from caption.errors import warn

DEFAULT = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
_STYLED = ("bold", "italic", "oblique", "light", "thin", "black", "mono", "condensed", "serif")
_CJK = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "IDEOGRAPHIC", "FULLWIDTH")


def lettering(text: str) -> tuple[str, Path]:
    """`text` on one line as it can be drawn, and the font file to draw it with.

    Characters that the best installed font lacks become "?", with a warning that says what to install.
    """
    text = "".join(" " if unicodedata.category(c) in ("Cc", "Zl", "Zp", "Zs") else c for c in text)
    text = unicodedata.normalize("NFC", text)
    wanted = {c for c in text if unicodedata.category(c) != "Cf"}
    font, missing = DEFAULT, _lacking(DEFAULT, wanted)
    for candidate in _installed() if missing else ():
        lacking = _lacking(candidate, wanted)
        if len(lacking) < len(missing):
            font, missing = candidate, lacking
        if not missing:
            break
    if missing:
        warn(_advice(min(missing)))
    absent = _lacking(font, set(text))
    return "".join(("?" if c in missing else "") if c in absent else c for c in text), font


def width_in_letters(text: str) -> int:
    """Roughly how many Latin letters wide `text` is."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _lacking(font: Path, characters: set[str]) -> set[str]:
    glyphs = _glyphs(font)
    return {c for c in characters if ord(c) >= len(glyphs) or not glyphs[ord(c)]}


@functools.cache
def _glyphs(font: Path) -> bytes:
    """A flag for each code point, up to the font's last. Empty for an unreadable or bitmap font."""
    try:
        face = ft2font.FT2Font(str(font))
        codes = list(face.get_charmap()) if face.scalable else []
    except (OSError, RuntimeError, ValueError):
        return b""
    flags = bytearray(max(codes, default=-1) + 1)
    for code in codes:
        flags[code] = 1
    return bytes(flags)


@functools.cache
def _installed() -> tuple[Path, ...]:
    """The system's fonts, plain sans-serif faces first. Matplotlib's own list misses fonts added later."""
    fonts = [Path(name) for name in font_manager.findSystemFonts()]
    real = [f for f in fonts if not any(word in f.name.lower() for word in ("lastresort", "coloremoji"))]
    return tuple(sorted(real, key=lambda f: (sum(word in f.name.lower() for word in _STYLED), f.name)))


def _advice(character: str) -> str:
    script = unicodedata.name(character, "UNNAMED").split()[0]
    if script in _CJK:
        kind, font, package = "Chinese, Japanese or Korean", "Noto Sans CJK", "fonts-noto-cjk"
    else:
        kind, font, package = script.lower(), "the Noto font for that script", "fonts-noto-core"
    return (
        f"No installed font can draw this text's {kind} characters, so they appear as '?'. Install {font} "
        f"(Debian and Ubuntu: apt install {package}; elsewhere: https://fonts.google.com/noto)."
    )
