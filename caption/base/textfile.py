"""Text and JSON files as people save them, read the same way in every locale."""

import codecs
import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any

from caption.base.limits import MAX_JSON_DEPTH
from caption.errors import CaptionError, warn

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or another Office document. Save it as CSV",
    b"\x1f\x8b": "a gzip archive. Unpack it",
    b"PAR1\x15": "a Parquet file. Export it as CSV or JSON Lines",
    b"\xff\xd8\xff": "a JPEG image. Give a text file",
    b"\x89PNG": "a PNG image. Give a text file",
}
_SAMPLE = 1 << 16  # bytes that a guess is based on
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")

# What Western text holds only when it is decoded wrongly.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7fÀ-ÏÑ-ÖØ-Üß-ïñ-öø-üœŒ‘’“”–—…€£°«»¡¿×\xa0]"  # a rare symbol
    r"|(?<=[a-z])[À-ÖØ-ÜŒ]|[À-ÖØ-ÜŒ](?=[A-Z][a-z])"  # a capital inside a word
    r"|(?<=[A-Za-z])[‘“«¡¿£€](?=[a-z])|(?<=[a-z])[”»](?=[a-z])"  # punctuation inside a word
    r"|(?<=[À-ÿ]{2})[À-ÿ]"  # a run of accented letters
)
# Each double-byte encoding, with the ranges of codes that hold its everyday characters and punctuation.
_EAST_ASIAN = {
    "cp949": ((0xA1A1, 0xA3FE), (0xB0A1, 0xC8FE)),
    "euc_jp": ((0xA1A1, 0xA5FE), (0xB0A1, 0xCFD3)),
    "gb18030": ((0xA1A1, 0xA3FE), (0xB0A1, 0xD7F9)),
    "cp932": ((0x8140, 0x8396), (0x889F, 0x9872)),
    "cp950": ((0xA140, 0xC67E),),
}
# Kana, and spaces between words, set Japanese and Korean apart from Chinese in the same ranges.
_HALLMARKS = {"euc_jp": "[ぁ-ヺ]", "cp949": "[가-힣] [가-힣]"}
_OTHER_LEGACY = ["cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "koi8_r"]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """The file's text with `\\n` line ends. A byte-order mark outranks `encoding`; a guess is warned of."""
    try:
        data = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CaptionError(f"Cannot read {path}: {reason}. Check the path.") from error
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise CaptionError(f"{path} is not text: it seems to be {kind}.")
    marked = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    known = marked or encoding or _wide_encoding(data)
    text = _decode(data, known, path) if known else _decode_unmarked(data, path)
    if len(_CONTROL.findall(text, 0, _SAMPLE)) > max(2, min(len(text), _SAMPLE) // 20):
        raise CaptionError(f"{path} seems not to be text. If it is, name its encoding with --encoding.")
    # Files that were joined end to end keep a mark at the start of each part.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")


def _decode(data: bytes, encoding: str, path: str | Path) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise CaptionError(
            f"{path}, line {line}: not valid {encoding}. Save the whole file as UTF-8, "
            "or name its encoding with --encoding."
        ) from error
    except (LookupError, ValueError) as error:
        raise CaptionError(
            f"Unknown text encoding {encoding!r}. Give --encoding a name such as utf-8, cp1252 or gb18030."
        ) from error


def _wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark, known by where the zero bytes of its ASCII characters fall."""
    head = data[:_SAMPLE]
    zeros = [head[offset::4].count(0) for offset in range(4)]
    if sum(zeros) <= max(1, len(head) // 50):
        return None
    if zeros[3] * 4 == len(head) and zeros[2] * 8 > len(head):
        return "utf-32-le"
    if zeros[0] * 4 == len(head) and zeros[1] * 8 > len(head):
        return "utf-32-be"
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    return "utf-16-le" if odd > 3 * even else "utf-16-be" if even > 3 * odd else None


def _decode_unmarked(data: bytes, path: str | Path) -> str:
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        lines = [line for line in data.splitlines() if not line.isascii()]
    if 4 * sum(_try_decode(line, "utf-8") is not None for line in lines) >= len(lines):
        return _decode(data, "utf-8", path)  # damaged or mixed UTF-8: any other reading would garble it
    sample = b"\n".join(lines[:500])
    encoding = _western(sample) or _east_asian(sample) or _other_legacy(sample)
    if encoding is None:
        raise CaptionError(f"Cannot tell the encoding of {path}. Save it as UTF-8, or give --encoding.")
    text = _decode(data, encoding, path)
    example = re.search(r".{0,20}[^\x00-\x7f].{0,20}", lines[0].decode(encoding, "replace"))
    warn(
        f"{path} is not UTF-8; it was read as {encoding}, giving {example[0] if example else ''!r}. "
        "If that is wrong, name the encoding with --encoding."
    )
    return text


def _try_decode(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def _western(sample: bytes) -> str | None:
    """Windows or Mac Western text. Its few accents are too little evidence for a statistical detector."""
    oddities = {
        name: len(_NOT_WESTERN.findall(text))
        for name in ("cp1252", "mac_roman")
        if (text := _try_decode(sample, name))
    }
    best = min(oddities, key=oddities.__getitem__)
    return best if 5 * oddities[best] <= sum(byte > 127 for byte in sample) else None


def _east_asian(sample: bytes) -> str | None:
    """The double-byte encoding under which nearly every character is an everyday one."""
    shares = {}
    for name, ranges in _EAST_ASIAN.items():
        text = _try_decode(sample, name) or ""
        codes = [int.from_bytes(c.encode(name, "replace")) for c in text[:_SAMPLE] if not c.isascii()]
        if codes and re.search(_HALLMARKS.get(name, ""), text):
            everyday = sum(low <= code <= high for code in codes for low, high in ranges)
            shares[name] = everyday / len(codes)
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and shares[best] >= 0.9 else None


def _other_legacy(sample: bytes) -> str | None:
    import charset_normalizer

    candidates = ["cp1252", "mac_roman", *_EAST_ASIAN, *_OTHER_LEGACY]
    match = charset_normalizer.from_bytes(sample, cp_isolation=candidates).best()
    return match.encoding if match else None


def read_json(path: str | Path, encoding: str | None = None) -> Any:
    return parse_json(read_text(path, encoding), path)


def parse_json(text: str, where: str | Path, *, first_line: int = 1, drop: tuple[str, ...] = ()) -> Any:
    """Parse `text`, which starts at `first_line` of the file `where`. Keys in `drop` are not kept."""
    start = f", line {first_line}" if first_line > 1 else ""
    if _too_deep(text):
        raise CaptionError(
            f"{where}{start}: JSON nested more than {MAX_JSON_DEPTH} levels deep. Is it the right file?"
        )
    try:
        return _decoder(drop).decode(text)
    except json.JSONDecodeError as error:
        raise CaptionError(
            f"{where}, line {first_line + error.lineno - 1}, column {error.colno}: not valid JSON "
            f"({error.msg.removesuffix(' at')}). Correct it there; JSON has no comments or trailing commas."
        ) from error
    except ValueError as error:
        raise CaptionError(f"{where}{start}: cannot use this JSON: {error}.") from error


@functools.cache
def _decoder(drop: tuple[str, ...]) -> json.JSONDecoder:
    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs):
            seen: dict[str, Any] = {}
            for key, value in pairs:
                if seen.setdefault(key, value) is not value and seen[key] != value:
                    raise ValueError(
                        f"the key {key!r} has two values in one object. Merge them or remove one"
                    )
        for key in drop:
            record.pop(key, None)
        return record

    return json.JSONDecoder(object_pairs_hook=build, strict=False)


def _too_deep(text: str) -> bool:
    """Whether the brackets outside strings nest past the limit, found without parsing."""
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return False
    data = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = data.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    steps = (1 if bracket in b"[{" else -1 for bracket in re.sub(rb'"[^"]*"?', b"", skeleton))
    return any(depth > MAX_JSON_DEPTH for depth in itertools.accumulate(steps))
