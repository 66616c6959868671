"""No shard or split of a folder is missed in silence."""

import json

import pyarrow
import pytest
from pyarrow import parquet

import caption
from caption import CaptionError


def table(path, *names):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table({"file_name": names, "caption": ["a dog"] * len(names)}), path)
    else:
        path.write_text("".join(f"{name},a dog runs\n" for name in names).join(["image,caption\n", ""]))


def sizes(dataset):
    return [len(own) for own in dataset.splits.values()]


def test_a_missing_shard_is_named(tmp_path):
    for number, name in enumerate(
        ("train-00000-of-00003", "train-00002-of-00003", "test-00000-of-00002", "dev-1-of-1")
    ):
        table(tmp_path / f"data/{name}.parquet", f"{number}.jpg")
    (problem,) = caption.read_dataset(tmp_path, need_images=False).problems
    assert problem.endswith("2 of its shards: data/test-00001-of-00002, data/train-00001-of-00003.")
    alone = caption.read_dataset(tmp_path / "data/test-00000-of-00002.parquet", need_images=False)
    assert "one shard of several" in alone.problems[0]


@pytest.mark.parametrize(
    ("stems", "expected"),
    [
        ("train restval val test", [2, 1, 1]),
        ("training validation testing", [1, 1, 1]),
        ("trainCaptions devCaptions testCaptions", [1, 1, 1]),
        ("Train2017 eval", [1, 1, 0]),
    ],
)
def test_the_usual_names_of_splits_hold_in_file_names(stems, expected, tmp_path):
    for number, stem in enumerate(stems.split()):
        table(tmp_path / f"{stem}.csv", f"{number}.jpg")
    assert sizes(caption.read_dataset(tmp_path, need_images=False)) == expected


@pytest.mark.parametrize("name", ["test.csv", "test2017.csv", "test.txt"])
def test_an_image_does_not_hide_the_split_that_shares_its_stem(name, tmp_path):
    table(tmp_path / name.replace("test", "train"), "a.jpg", "c.jpg")
    table(tmp_path / name, "b.jpg")
    for image in ("a", "b", "c", name.partition(".")[0]):
        (tmp_path / f"{image}.jpg").touch()
    assert sizes(caption.read_dataset(tmp_path)) == [2, 0, 1]


def test_arrow_is_named_for_what_it_is(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/data-00000-of-00001.arrow").write_bytes(b"\xff\xff\xff\xff")
    for name in ("dataset_dict.json", "train/dataset_info.json", "train/state.json"):
        (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / "train/data-00000-of-00001.arrow"):
        with pytest.raises(CaptionError, match="is Arrow.*Parquet"):
            caption.read_dataset(path)


def test_score_names_the_data_that_it_was_given(tmp_path):
    table(tmp_path / "data/test.parquet", "a.jpg")
    table(tmp_path / "data/val.parquet", "b.jpg")
    (tmp_path / "results.json").write_text(json.dumps([{"image_id": "b.jpg", "caption": "a dog"}]))
    scores = caption.score(tmp_path / "results.json", tmp_path / "data", meteor=False)
    assert (scores["data"], scores["split"]) == (str(tmp_path / "data"), "val")


def test_score_counts_objects_that_are_not_there(tmp_path):
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 9, "height": 9} for n in (1, 2)]
    captions = [{"id": n, "image_id": n, "caption": "a thing"} for n in (1, 2)]
    boxes = [{"id": n, "image_id": n, "category_id": 1, "bbox": [0, 0, 4, 4]} for n in (1, 2)]
    files = {
        "captions_val2017": {"images": images, "annotations": captions},
        "instances_val2017": {
            "images": images,
            "annotations": boxes,
            "categories": [{"id": 1, "name": "cup"}],
        },
        "../results": [
            {"image_id": 1, "caption": "a cup"},
            {"image_id": 2, "caption": "an orange and a cup"},
        ],
    }
    (tmp_path / "annotations").mkdir()
    for name, content in files.items():
        (tmp_path / f"annotations/{name}.json").write_text(json.dumps(content))
    scores = caption.score(tmp_path / "results.json", tmp_path, meteor=False)
    assert (scores["chair_s"], scores["chair_i"]) == pytest.approx((50, 100 / 3))
