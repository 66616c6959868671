"""Whole data sets: folders, splits and where the images are."""

import json
from collections import Counter
from pathlib import Path

import pytest

from caption.data.read import dump, read_dataset, summarise
from caption.errors import CaptionError

DATA = Path(__file__).parents[3] / "shared" / "data"
real = pytest.mark.skipif(not DATA.is_dir(), reason="the real data sets are not beside the checkout")


def lay_out(root, files, images=()):
    for name, content in {**dict.fromkeys(images, ""), **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return root


def splits(dataset):
    return {row["image"]: row["split"] for row in dump(dataset)}


def paths(dataset, root):
    return sorted(e.path.relative_to(root).as_posix() for split in dataset.splits.values() for e in split)


def sizes(dataset):
    return [split["images"] for split in summarise(dataset)["splits"].values()]


def table(*images):
    return "image,caption\n" + "".join(f"{image},A dog\n" for image in images)


@pytest.mark.parametrize("text", ["", "Flickr8k_text/"])
def test_official_flickr8k(tmp_path, text):
    files = {
        "Flickr8k.token.txt": "".join(f"{n}#0\tA dog\n" for n in ("a.jpg", "b.jpg", "c.jpg", "x.jpg.1")),
        "Flickr8k.lemma.token.txt": "a.jpg#0\tlemma\n",
        "ExpertAnnotations.txt": "a.jpg\tb.jpg#2\t1\t1\t2\n",
        "Flickr_8k.trainImages.txt": "a.jpg\n",
        "Flickr_8k.devImages.txt": "b.jpg\n",
        "Flickr_8k.testImages.txt": "c.jpg\n",
    }
    images = [f"Flicker8k_Dataset/{n}.jpg" for n in "abc"]
    lay_out(tmp_path, {text + name: value for name, value in files.items()}, [*images, "__MACOSX/._a.jpg"])
    before = sorted(tmp_path.rglob("*"))
    for path in (tmp_path, tmp_path / text / "Flickr8k.token.txt"):
        dataset = read_dataset(path)
        assert splits(dataset) == {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}
        assert paths(dataset, tmp_path) == images
        assert len(dataset.problems) == 1 and "1 image" in dataset.problems[0]
        assert "x.jpg.1" in dataset.problems[0]
    assert sorted(tmp_path.rglob("*")) == before


def test_flickr30k_with_lists_of_ids_and_a_second_copy_of_the_images(tmp_path):
    text = "image_name| comment_number| comment\n1.jpg| 0| A dog\n2.jpg| 0| A cat\n"
    files = {"f/results.csv": text, "train.txt": "1\n", "test.txt": "2\n"}
    lay_out(tmp_path, files, ["f/f/1.jpg", "f/f/2.jpg", "f/f/f/1.jpg", "f/f/f/2.jpg"])
    dataset = read_dataset(tmp_path)
    assert splits(dataset) == {"1.jpg": "train", "2.jpg": "test"}
    assert paths(dataset, tmp_path) == ["f/f/1.jpg", "f/f/2.jpg"]


@pytest.mark.parametrize("year", [2014, 2017])
@pytest.mark.parametrize("folder", ["", "images/"])
def test_coco(tmp_path, capsys, year, folder):
    files = {
        f"annotations/captions_{split}{year}.json": {
            "images": [{"id": i, "file_name": f"{i}.jpg"}, {"id": 9, "file_name": "bare.jpg"}],
            "annotations": [{"id": 1, "image_id": i, "caption": "A dog \n"}],
        }
        for i, split in enumerate(["train", "val"])
    }
    lay_out(tmp_path, files, [f"{folder}train{year}/0.jpg", f"{folder}val{year}/1.jpg"])
    dataset = read_dataset(tmp_path)
    assert splits(dataset) == {"0.jpg": "train", "1.jpg": "val"}
    assert (dataset.splits["val"][0].image_id, dataset.splits["val"][0].captions) == (1, ("A dog",))
    assert "bare.jpg" in dataset.problems[0]
    assert capsys.readouterr().out == ""


def test_hugging_face_folders_may_repeat_names(tmp_path):
    record = {"file_name": "1.jpg", "text": "A dog"}
    files = {"train/metadata.jsonl": record, "validation/metadata.csv": table("1.jpg")}
    dataset = read_dataset(lay_out(tmp_path, files, ["train/1.jpg", "validation/1.jpg"]))
    assert dataset.format == "huggingface"
    assert splits(dataset) == {"train/1.jpg": "train", "validation/1.jpg": "val"}
    assert paths(dataset, tmp_path) == ["train/1.jpg", "validation/1.jpg"]


def test_a_file_for_each_split(tmp_path):
    lay_out(tmp_path, {"train.csv": table("a.jpg", "b.jpg"), "test.csv": table("b.jpg")}, ["a.jpg", "b.jpg"])
    dataset = read_dataset(tmp_path)
    assert splits(dataset) == {"a.jpg": "train", "b.jpg": "test"}
    assert "several splits" in dataset.problems[0]
    lay_out(tmp_path, {"val.csv": "damaged"})
    with pytest.raises(CaptionError, match="val.csv"):
        read_dataset(tmp_path)


def test_a_text_file_beside_each_image(tmp_path):
    files = {"a.txt": "One\r\n\r\nTwo\r\n", "x/b.PNG.txt": "Three", "lost.txt": "Four"}
    dataset = read_dataset(lay_out(tmp_path, files, ["a.jpg", "x/b.PNG", "bare.jpg"]))
    assert [(r["image"], r["captions"]) for r in dump(dataset)] == [
        ("a.jpg", ["One", "Two"]),
        ("x/b.PNG", ["Three"]),
    ]
    assert "bare.jpg" in dataset.problems[0] and "lost.txt" in dataset.problems[1]


@pytest.mark.parametrize("name", ["captions.jsonl", "scenes.jsonl"])
def test_regions_are_not_captions(tmp_path, name):
    record = {"image": "images/a.png", "captions": ["A red square"], "split": "val"}
    lay_out(tmp_path, {name: record, "regions.json": {"images/a.png": "red"}}, ["images/a.png"])
    dataset = read_dataset(tmp_path)
    assert (list(dump(dataset)), dataset.problems) == ([record], ())


def test_the_hash_split_is_stable(tmp_path):
    images = [f"{i}.jpg" for i in range(2000)]
    whole = splits(read_dataset(lay_out(tmp_path, {"a.csv": table(*images)}), need_images=False))
    assert all(150 < Counter(whole.values())[split] < 250 for split in ("val", "test"))
    part = read_dataset(lay_out(tmp_path, {"a.csv": table(*images[::-3])}, images[1:100:3]))
    assert splits(part) == {name: whole[name] for name in images[1:100:3]}
    assert "634 images left out (not found" in part.problems[0]


def test_names_as_windows_writes_them(tmp_path):
    text = table(r"C:\Users\me\Pictures\A.JPG", r"pics\b.jpg", "caf\u00e9.jpg", "d")
    images = ["pics/a.jpg", "pics/b.jpg", "pics/cafe\u0301.jpg", "pics/d.png"]
    dataset = read_dataset(lay_out(tmp_path, {"mine.csv": text}, images))
    assert (sum(sizes(dataset)), dataset.problems) == (4, ())
    assert "pics/b.jpg" in splits(dataset)


def test_one_file_under_two_names_is_reported(tmp_path):
    dataset = read_dataset(lay_out(tmp_path, {"a.csv": table("pics/1.jpg", "1.jpg")}, ["pics/1.jpg"]))
    assert "another name" in dataset.problems[0]


def test_an_image_is_never_taken_for_its_namesake(tmp_path):
    text = table("cats/1.jpg", "dogs/1.jpg", "2.jpg")
    dataset = read_dataset(lay_out(tmp_path, {"a.csv": text}, ["cats/1.jpg", "cats/2.jpg", "dogs/2.jpg"]))
    assert paths(dataset, tmp_path) == ["cats/1.jpg"]
    assert "dogs/1.jpg" in dataset.problems[0] and "several files" in dataset.problems[1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": table("a.jpg")}, "--images"),
        ({"a.csv": table("a.jpg"), "b.csv": table("a.jpg")}, "a.csv, b.csv"),
        ({"a.jpg": ""}, "no captions"),
        ({"a.csv": "image,caption\n"}, "a.csv"),
    ],
)
def test_folders_that_cannot_be_read(tmp_path, files, message):
    with pytest.raises(CaptionError, match=message):
        read_dataset(lay_out(tmp_path, files))


def test_missing_paths(tmp_path):
    with pytest.raises(CaptionError, match="does not exist"):
        read_dataset(tmp_path / ("x" * 300))
    with pytest.raises(CaptionError, match="--images"):
        read_dataset(tmp_path, tmp_path / "absent")


@real
def test_real_flickr8k_in_english_and_chinese():
    english = read_dataset(DATA / "flickr8k")
    assert sizes(english) == [6000, 1000, 1000]
    assert "2258277193_586949ec62.jpg.1" in english.problems[0]
    assert splits(read_dataset(DATA / "flickr8k-cn", DATA / "flickr8k")) == splits(english)
    images = DATA / "flickr8k" / "Flicker8k_Dataset"
    assert splits(read_dataset(DATA / "flickr8k-cn", images, need_images=False)) == splits(english)


@real
def test_real_coco():
    assert sizes(read_dataset(DATA / "coco")) == [80, 400, 0]
    with pytest.raises(CaptionError, match="instances"):
        read_dataset(DATA / "coco" / "annotations" / "instances_val2017.json")
