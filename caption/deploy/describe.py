"""Caption images with the model in this folder. It needs only onnxruntime, numpy and pillow.

    python describe.py IMAGE... [--maps] [--overlay DIR]

From Python, `Model().describe(path)` gives the caption, its words, and a map for each word.
"""

import argparse
import io
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageDraw, ImageOps


def load_image(path: str | Path, at_least: int) -> Image.Image:
    """Upright, in 8-bit sRGB, with transparent parts on white."""
    with Image.open(path) as file:
        file.draft(None, (at_least, at_least))
        image = ImageOps.exif_transpose(file)
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values state no range; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.array(image) / 257 + 0.5).astype(np.uint8)).convert("RGB")
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    if profile and image.mode in ("RGB", "CMYK"):
        try:
            source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            if "srgb" not in ImageCms.getProfileDescription(source).lower():
                return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
        except (OSError, ImageCms.PyCMSError):  # a damaged profile does not spoil the pixels
            pass
    return image.convert("RGB")


class Model:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.config = json.loads(Path(folder, "model.json").read_text("utf-8"))
        self.encoder, self.decoder = (
            onnxruntime.InferenceSession(str(Path(folder, name)), providers=["CPUExecutionProvider"])
            for name in ("encoder.onnx", "decoder.onnx")
        )

    def seen(self, path: str | Path) -> Image.Image:
        """The square that the encoder reads, which the maps cover."""
        size, crop = self.config["image_size"], self.config["crop"]
        image = load_image(path, 2 * size)
        width, height = image.size
        x, y = ((1 - crop * min(image.size) / side) / 2 if crop else 0 for side in image.size)
        box = (x * width, y * height, (1 - x) * width, (1 - y) * height)
        return image.resize((size, size), Image.Resampling.BICUBIC, box=box)

    def _allowed(self, log_probs: np.ndarray, said: list[int]) -> np.ndarray:
        config, log_probs = self.config, log_probs.copy()
        log_probs[said] *= config["repetition_penalty"]
        log_probs[config["never"] + [config["end"]] * (not said)] = -np.inf
        if size := config["no_repeat"]:
            grams = (said[at : at + size] for at in range(len(said) - size + 1))
            log_probs[[gram[-1] for gram in grams if gram[:-1] == said[len(said) - size + 1 :]]] = -np.inf
        return log_probs

    def _search(self, pixels: np.ndarray) -> tuple[list[int], list[dict[str, np.ndarray]]]:
        """Beam search, in which a caption that ends keeps its place, so that the beam narrows."""
        config, beam = self.config, self.config["beam"]
        memory = last = _run(self.encoder, {"pixels": pixels})
        live: list[Any] = [(np.float32(0), [], [])]  # each a total, its words, and their maps
        ended: list[Any] = []
        for length in range(1, config["max_length"] + 1):
            totals = np.stack(
                [one[0] + self._allowed(last["log_probs"][n], one[1]) for n, one in enumerate(live)]
            )
            going = []
            for place in np.argsort(-totals, axis=None, kind="stable")[: beam - len(ended)]:
                row, word = divmod(int(place), totals.shape[1])
                if word == config["end"]:
                    ended.append((totals[row, word] / length ** config["length_penalty"], *live[row][1:]))
                elif totals[row, word] > -np.inf:
                    going.append((row, word))
            if not going:
                break
            rows, words = np.resize(np.array(going, np.int64), (beam, 2)).T  # spare rows repeat the others
            state = {name.removeprefix("next_"): one[rows] for name, one in last.items() if "state_" in name}
            maps = {"attention": last["attention"][rows]}
            last = _run(self.decoder, memory | state | {"words": words})
            maps |= {"posterior": last["posterior"]} if "posterior" in last else {}
            live = [
                (totals[row, word], [*live[row][1], word], [*live[row][2], {k: maps[k][n] for k in maps}])
                for n, (row, word) in enumerate(going)
            ]
        return max(ended or live, key=lambda one: one[0])[1:]

    def describe(self, image: str | Path) -> dict[str, Any]:
        """`attention`, and a marginal model's `posterior`, are words x rows x columns."""
        config = self.config
        ids, maps = self._search(np.array(self.seen(image)).transpose(2, 0, 1)[None])
        text = "".join(config["spellings"][word] for word in ids) + " "
        for apart, together in config["closed_up"].items():
            text = text.replace(apart, together)
        found = {"caption": text.strip(), "words": [config["words"][word] for word in ids]}
        return found | {
            name: np.reshape([one[name] for one in maps], (-1, *config["grid"])) for name in maps[0]
        }


def _run(session: Any, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    found = session.run(None, {one.name: values[one.name] for one in session.get_inputs()})
    return {one.name: value for one, value in zip(session.get_outputs(), found, strict=True)}


def overlay(image: Image.Image, found: dict[str, Any], columns: int = 5) -> Image.Image:
    """A panel for each word, lit where its map is high."""
    kind, side, line = "posterior" if "posterior" in found else "attention", 224, 28
    rows, image = -(-len(found["words"]) // columns), image.resize((side, side))
    sheet = Image.new("RGB", (columns * (side + 4), rows * (side + line) + line), "white")
    pen, dark = ImageDraw.Draw(sheet), image.point(lambda value: value // 4)
    for number, (word, weights) in enumerate(zip(found["words"], found[kind], strict=True)):
        x, y = number % columns * (side + 4) + 2, number // columns * (side + line)
        light = Image.fromarray((255 * weights / weights.max()).astype(np.uint8)).resize(image.size)
        sheet.paste(Image.composite(image, dark, light), (x, y + line))
        pen.text((x, y + 6), word, "black", font_size=16)
    pen.text(
        (2, sheet.height - line + 7),
        f"Brighter is a higher {kind}, scaled for each word.",
        "gray",
        font_size=13,
    )
    return sheet


def main() -> int:
    parser = argparse.ArgumentParser(description="Caption images with the model in this script's folder.")
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE")
    parser.add_argument("--maps", action="store_true", help="print JSON, with a map for each word")
    parser.add_argument("--overlay", type=Path, metavar="DIR", help="draw the maps into new files here")
    options, failed = parser.parse_args(), False
    model = Model()
    for path in options.images:
        try:
            found = model.describe(path)
            record = json.dumps({"image": str(path)} | found, default=np.ndarray.tolist)
            print(record if options.maps else f"{path}\t{found['caption']}")
            if options.overlay:
                options.overlay.mkdir(parents=True, exist_ok=True)
                with (options.overlay / f"{path.stem}.attention.png").open("xb") as file:
                    overlay(model.seen(path), found).save(file, "PNG", compress_level=1)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            print(f"{path}: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
