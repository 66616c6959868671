"""Features that users bring."""

import base64
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import TINY, assert_same_weights, flags

import caption
from caption import CaptionError, CaptionWarning
from caption.base.maps import Layout
from caption.data.dataset import Example
from caption.features.precomputed.source import PrecomputedFeatures
from caption.features.precomputed.store import Store

SETTINGS = {name: value for name, value in TINY.items() if name not in ("encoder", "image_size")} | {
    "epochs": 1
}
SIZE = (64, 48)


def regions(number, width=7):
    chance = np.random.default_rng(number)
    corners = chance.random((2 + number % 3, 2)) / 2
    boxes = np.hstack([corners, corners + 0.4]) * np.tile(SIZE, 2)
    return chance.random((len(boxes), width)).astype(np.float32), boxes.astype(np.float32)


def tsv_line(name, values, boxes, wrap=bytes.decode):
    return "\t".join(
        map(str, [name, *SIZE, len(boxes), *(wrap(base64.b64encode(one)) for one in (boxes, values))])
    )


def write(kind, folder, arrays):
    """Returns the path to give as --features."""
    folder.mkdir(exist_ok=True)
    if kind.startswith("tsv"):
        lines = [
            tsv_line(name, *own, str if "python 3" in kind else bytes.decode) for name, own in arrays.items()
        ]
        if "quoted" in kind:
            lines = ['"' + line.replace("\t", '"\t"') + '"\t' for line in lines]
        if "parts" in kind:
            for part in range(2):
                (folder / f"train.tsv.{part}").write_text("\n".join(lines[part::2]))
            return folder
        header = "\ufeffimage_id\timage_w\timage_h\tnum_boxes\tboxes\tfeatures\r\n" * ("header" in kind)
        (folder / "a.tsv").write_bytes((header + "\r\n".join(lines) + "\r\n\r\n").encode())
        return folder / "a.tsv"
    for name, (values, boxes) in arrays.items():
        if kind == "npz":
            np.savez(folder / f"{name}.npz", x=values, bbox=boxes, image_w=SIZE[0], image_h=SIZE[1])
        elif kind == "safetensors":
            tensors = {"vectors": values, "boxes": boxes / np.tile(SIZE, 2)}
            save_file(
                {key: torch.from_numpy(one) for key, one in tensors.items()}, folder / f"{name}.safetensors"
            )
        else:
            for part in ("bu_att", "bu_box", "bu_fc"):
                (folder / part).mkdir(exist_ok=True)
            np.savez_compressed(folder / f"bu_att/{name}.npz", z=values)
            np.save(folder / f"bu_box/{name}.npy", boxes / np.tile(SIZE, 2))
            np.save(folder / f"bu_fc/{name}.npy", values.mean(0))
    return folder / {"prefix": "bu", "att": "bu_att"}.get(kind, "")


def served(path, examples):
    items = Store(path).match(examples)
    return PrecomputedFeatures([items[one.path] for one in examples], [one.path for one in examples])


@pytest.mark.parametrize("width", [7, 300])
@pytest.mark.parametrize(
    "kind",
    [
        "tsv",
        "tsv header",
        "tsv python 3",
        "tsv parts",
        "tsv quoted",
        "npz",
        "safetensors",
        "parent",
        "prefix",
        "att",
    ],
)
def test_every_layout_gives_the_same_regions(kind, width, tmp_path):
    arrays = {number: regions(number, width) for number in (42, 7, 1000, 5)}
    examples = [
        Example(name := f"COCO_val2014_{number:012}.jpg", tmp_path / name, (), name) for number in arrays
    ]
    batch = served(write(kind, tmp_path / "f", arrays), examples).annotations(range(4))
    for row, (values, boxes) in enumerate(arrays.values()):
        np.testing.assert_array_equal(batch.values[row][batch.mask[row]], values)
        np.testing.assert_allclose(batch.boxes[row][batch.mask[row]], boxes / np.tile(SIZE, 2), atol=1e-6)


def test_a_grid_trains_as_its_encoder_does_and_as_regions_too(scenes, tmp_path):
    data, first = (
        caption.read_dataset(scenes),
        caption.train(scenes, tmp_path / "encoded", **TINY | {"epochs": 1}),
    )
    model, examples = caption.load(first.folder), sum(caption.read_dataset(scenes).splits.values(), ())
    for name in ("grid", "channels first", "regions"):
        (tmp_path / name).mkdir()
    for one, values in zip(
        examples, model.encode([one.path for one in examples]).values.numpy(), strict=True
    ):
        np.save(tmp_path / "grid" / f"{one.path.stem}.npy", values.reshape(4, 4, -1))
        np.save(tmp_path / "channels first" / f"{one.path.name}.npy", values.T.reshape(1, -1, 4, 4))
        np.savez(tmp_path / "regions" / f"{one.path.stem}.npz", feat=values, boxes=Layout.of_grid(4, 4).boxes)
    usual = caption.evaluate(model, data, meteor=False)
    for name in ("grid", "channels first", "regions"):
        run = caption.train(data, tmp_path / f"{name} run", features=tmp_path / name, **SETTINGS)
        brought = caption.evaluate(run.folder, data, features=tmp_path / name, meteor=False)
        assert brought.texts == usual.texts and brought.attention == pytest.approx(usual.attention, abs=1e-4)
        assert (brought.found[0].layout.grid is None) == (name == "regions")


@pytest.fixture(scope="module")
def brought(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("brought")
    arrays = {path.stem: regions(number) for number, path in enumerate(sorted((scenes / "images").iterdir()))}
    features = write("tsv", folder / "features", arrays)
    bare = shutil.copytree(scenes, folder / "bare", ignore=shutil.ignore_patterns("*.png"))
    run = caption.train(
        bare, folder / "run", features=features, preset="adaptive", **SETTINGS | {"monitor": True}
    )
    return arrays, features, bare, run.folder


def test_regions_need_photographs_only_to_be_drawn(brought, run, runs, scenes, tmp_path):
    _, features, bare, model = brought
    same = caption.train(scenes, tmp_path / "run", features=features, preset="adaptive", **SETTINGS)
    assert_same_weights(model, same.folder)
    assert (
        "peak"
        in json.loads(
            run("eval", model, "--data", bare, "--features", features, "--no-meteor", "--json").out
        )["attention"]
    )
    assert not caption.compare([model], bare, tmp_path / "bare.html", features=features).gallery
    assert (
        len(caption.compare([model, runs["soft"]], scenes, tmp_path / "a.html", features=features).gallery)
        == 6
    )
    photo = scenes / "images/test-00000.png"
    line = json.loads(
        run("describe", photo, "--model", model, "--features", features, "--maps", "--overlay", tmp_path).out
    )
    np.testing.assert_allclose(np.sum(line["attention"], 1) + line["extras"]["sentinel"], 1, atol=1e-4)
    assert (
        len(line["locations"]) == len(line["attention"][0])
        and (tmp_path / "test-00000.attention.png").exists()
    )
    for command in (
        ("describe", photo, "--model", model),
        ("eval", model, "--data", scenes),
        ("train", "--data", scenes, "--out", model, "--resume", "--epochs", 2),
    ):
        assert "--features" in run(*command, code=1).err
    assert (
        "Leave out --features"
        in run("eval", runs["soft"], "--data", scenes, "--features", features, code=1).err
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda arrays: {f"x{name}": own for name, own in arrays.items()},
            "no features for 28 of 28.*ids are like xtest",
        ),
        (
            lambda arrays: dict(list(arrays.items())[:-1]),
            "1 of 28 images, such as .*val-00005.*--skip-bad-images",
        ),
        (
            lambda arrays: arrays | {"train-00003": regions(3, 9)},
            "width 7, but those of 1 images.*has width 9",
        ),
    ],
)
@pytest.mark.parametrize("kind", ["tsv", "npz"])
def test_a_mismatch_is_named_before_the_first_step(kind, change, message, brought, run, tmp_path):
    arrays, _, bare, _ = brought
    features = write(kind, tmp_path / "f", change(arrays))
    with pytest.raises(CaptionError, match=message):
        caption.train(bare, tmp_path / "run", features=features, **SETTINGS)
    assert not list((tmp_path / "run").glob("*.safetensors"))


def test_other_faults_are_named(brought, run, tmp_path):
    arrays, features, bare, model = brought
    wide = write("npz", tmp_path / "wide", {name: regions(1, 9) for name in arrays})
    assert (
        "model reads vectors of width 7" in run("eval", model, "--data", bare, "--features", wide, code=1).err
    )
    train = ("train", "--data", bare, "--out", tmp_path / "run", *flags(SETTINGS), "--features")
    (tmp_path / "cut.tsv").write_bytes(features.read_bytes()[:-20])
    assert "line 34, is cut short" in run(*train, tmp_path / "cut.tsv", code=1).err
    assert "line 1, is not a row" in run(*train, bare / "captions.jsonl", code=1).err
    assert "--finetune" in run(*train, features, "--finetune", 1, code=1).err
    assert "No effect from --grid" in run(*train, features, "--grid", 2, "--window", "local-p", code=1).err

    example = [Example("a.jpg", tmp_path / "a.jpg", (), "a.jpg")]
    (tmp_path / "one").mkdir()
    np.savez(tmp_path / "one/a.npz", feat=np.array([{}]))
    with pytest.raises(CaptionError, match="Pickled"):
        served(tmp_path / "one", example)
    np.savez(tmp_path / "one/a.npz", feat=np.full((2, 3), np.nan))
    with pytest.raises(CaptionError, match="finite"):
        served(tmp_path / "one", example).annotations([0])
    np.savez(tmp_path / "one/a.npz", feat=np.ones((1, 3)), boxes=[[0, 10, 50, 40]])
    with pytest.warns(CaptionWarning, match="no image size"):
        assert served(tmp_path / "one", example).annotations([0]).boxes.tolist() == [[[0, 0.25, 1, 1]]]
