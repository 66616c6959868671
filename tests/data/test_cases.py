"""Data and results as people have them, each with the right reading."""

import gzip
import io
import json

import pytest
from PIL import Image
from support import TINY

import caption
from caption import CaptionError, CaptionWarning
from caption.data.read import dump
from caption.scoring import metrics

THINGS = ("kite", "lamp", "boat")


def sentence(thing):
    return f"a yellow {thing} lies on the shelf"


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (4, 4)).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder / next(iter(files))


def read(path, **options):
    dataset = caption.read_dataset(path, **{"need_images": False} | options)
    return {row["image"]: (row["split"], row["captions"]) for row in dump(dataset)}, " ".join(
        dataset.problems
    )


def coco(*annotations, name="a.jpg"):
    return {
        "images": [{"id": 1, "file_name": name}],
        "annotations": [{"image_id": 1} | one for one in annotations],
    }


def results(folder, texts):
    return write(
        folder, {"results.json": [{"image_id": key, "caption": text} for key, text in texts.items()]}
    )


def test_a_test_file_without_captions(tmp_path):
    files = {
        f"annotations/{split}.json": coco({"caption": "a dog"}, name=f"{split}.jpg")
        for split in ("train", "val")
    }
    write(tmp_path, files | {"annotations/test.json": {"images": [{"id": 3, "file_name": "test.jpg"}]}})
    found, problems = read(tmp_path)
    assert [split for split, _ in found.values()] == ["train", "val"]
    assert "test.json is not read: it lists images without captions" in problems


def test_cocos_format_takes_a_caption_column(tmp_path):
    path = write(tmp_path, {"refs.json": coco({"caption": "黄色い凧", "tokenized_caption": "黄色い 凧"})})
    assert read(path, caption_column="tokenized_caption")[0]["a.jpg"][1] == ["黄色い 凧"]
    with pytest.raises(CaptionError, match="--caption-column 'nonsense'"):
        read(path, caption_column="nonsense")


@pytest.mark.parametrize("form", [coco, lambda *rows: [{"image": "a.jpg"} | row for row in rows]])
def test_flagged_captions_are_left_out_and_counted(form, tmp_path):
    rows = (
        {"caption": "good", "is_rejected": False},
        {"caption": "x", "is_precanned": True},
        {"caption": "y", "is_rejected": True},
    )
    found, problems = read(write(tmp_path, {"refs.json": form(*rows)}))
    assert found["a.jpg"][1] == ["good"] and "2 captions flagged" in problems


@pytest.mark.parametrize("gap", ["\t ", " "])
def test_names_without_a_suffix(gap, tmp_path):
    text = "".join(f"PIC_00{n}{gap}{sentence(thing)}\n" for n, thing in enumerate(THINGS))
    path = write(tmp_path, {"captions.txt": text} | {f"images/PIC_00{n}.jpg": None for n in range(3)})
    assert [own for _, own in read(path, need_images=True)[0].values()] == [[sentence(one)] for one in THINGS]


def test_several_images_in_a_record(tmp_path):
    path = write(
        tmp_path, {"all.json": {"test": [{"report": "clear", "image_path": ["a/0.png", "a/1.png"]}]}}
    )
    found, problems = read(path, caption_column="report")
    assert (
        found == dict.fromkeys(["a/0.png", "a/1.png"], ("test", ["clear"])) and "several images" in problems
    )


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"annotation": {"caption": "a dog"}}, None),
        ({"sentences": {"raw": ["a dog"], "sentid": [1]}}, None),
        ({"meta": {"labels": {"captions": [{"text": "a dog"}]}}}, None),
        ({"captions": {"de": "ein Hund", "en": ["a dog"]}}, "captions.en"),
        ({"captions": {"de": "ein Hund", "en": ["a dog"]}}, "en"),
    ],
)
def test_captions_nested_in_an_object(record, column, tmp_path):
    path = write(tmp_path, {"all.json": [{"image": "a.jpg"} | record]})
    assert read(path, caption_column=column)[0]["a.jpg"][1] == ["a dog"]


@pytest.mark.parametrize(
    "files",
    [
        {"shelf_test.json": [{"image": f"{n}.jpg", "caption": "a"} for n in range(12)]},
        {"all.csv": "image,fold,caption\n" + "".join(f"{n}.jpg,Testing,a\n" for n in range(12))},
        {"all.json": [{"image": f"{n}.jpg", "caption": "a", "phase": "test"} for n in range(12)]},
        {"all.json": coco({"caption": "a"}) | {"images": [{"id": 1, "file_name": "a.jpg", "usage": "test"}]}},
    ],
)
def test_stated_splits_win_over_a_hash(files, tmp_path):
    found, problems = read(write(tmp_path, files))
    assert {split for split, _ in found.values()} == {"test"} and problems


def test_a_made_up_split_is_announced(run, tmp_path):
    path = write(tmp_path, {"all.csv": "image,caption\na.jpg,a dog\n", "a.jpg": None})
    assert (
        "hash" in run("data", path).err and json.loads(run("data", path, "--json").out)["split_by"] == "hash"
    )


def test_a_file_that_is_passed_over_and_a_namesake_are_reported(tmp_path):
    files = {
        "captions.csv": "image,caption\nnew/a.jpg,x\nnew/b.jpg,y\n",
        "test.csv": "image,caption\nc.jpg,z\n",
    }
    write(tmp_path, files | {"val.pkl": "?", "new/a.jpg": None, "old/b.jpg": None})
    problems = read(tmp_path, need_images=True)[1]
    assert all(
        part in problems
        for part in ("test.csv is not read", "val.pkl is not read", "namesake is used: new/b.jpg")
    )


def test_a_spreadsheet_beside_a_table_and_a_sheet_for_each_split(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    rows = [
        ["My captions"],
        [],
        ["Image", "Caption"],
        [42, 'A "wet"\tdog,\nrunning'],
        ["b.jpg", "NA"],
        ["c.jpg", 7],
    ]
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "test.xlsx")
    write(tmp_path, {"train.csv": "image,caption\na.jpg,a dog\n", "~$test.xlsx": "Excel's lock"})
    tests = {"42": ("test", [rows[3][1]]), "b.jpg": ("test", ["NA"]), "c.jpg": ("test", ["7"])}
    assert read(tmp_path)[0] == tests | {"a.jpg": ("train", ["a dog"])}
    book.active.title = "Test"
    book.create_sheet("Train").append(["a.jpg", "a dog"])
    book.create_sheet("Notes").append(["by me"])
    book.save(tmp_path / "all.xlsx")
    found, problems = read(tmp_path / "all.xlsx")
    assert found == tests | {"a.jpg": ("train", ["a dog"])} and "'Notes' is not read" in problems


def test_gzipped_text(tmp_path):
    packed = gzip.compress('{"image": "a.jpg", "caption": "a café", "split": "val"}\n'.encode() * 2)
    (tmp_path / "captions.jsonl.gz").write_bytes(packed)
    assert read(tmp_path)[0] == {"a.jpg": ("val", ["a café"] * 2)}
    (tmp_path / "captions.jsonl.gz").write_bytes(packed[:-9])
    with pytest.raises(CaptionError, match="Cannot read .*captions.jsonl.gz"):
        read(tmp_path)


@pytest.mark.parametrize("path", [lambda n: f"{n}.png", lambda n: None, lambda n: "same.png"])
def test_parquet_with_the_images_inside(path, tmp_path):
    import pyarrow.parquet

    (tmp_path / "data").mkdir()
    for shard, name in enumerate(
        ["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"]
    ):
        rows = []
        for number in range(2):
            Image.new("L", (4, 4), 2 * shard + number).save(picture := io.BytesIO(), "PNG")
            rows.append(
                {
                    "image": {"bytes": picture.getvalue(), "path": path(number)},
                    "caption": [f"tone {2 * shard + number}"],
                }
            )
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"data/{name}.parquet")
    splits = caption.read_dataset(tmp_path).splits
    assert [len(own) for own in splits.values()] == [4, 2, 0]
    for example in splits["train"] + splits["val"]:
        assert example.captions == (f"tone {Image.open(example.path).getpixel((0, 0))}",)
    assert caption.train(tmp_path, tmp_path / "run", **TINY | {"epochs": 1}).best.exists()
    with pytest.raises(CaptionError, match="as Parquet"):
        read(write(tmp_path, {"broken.parquet": "PAR1"}))


@pytest.mark.parametrize(
    "saving", [{}, {"compression": "zstd", "row_group_size": 1}, {"compression": None, "version": "1.0"}]
)
@pytest.mark.parametrize(
    "form", ["plain", "categories", "large strings", "pandas index", "reversed", "bare bytes"]
)
def test_parquet_however_it_was_saved(form, saving, tmp_path):
    import pyarrow.parquet

    columns = {
        "file_name": ["a.jpg", "b.jpg"],
        "Caption": ['A "café", wet', "007"],
        "split": ["train", "test"],
    }
    columns |= {"pandas index": {"__index_level_0__": [7, 3]}, "bare bytes": {"jpg": [b"1", b"2"]}}.get(
        form, {}
    )
    kinds = {
        "categories": pyarrow.dictionary(pyarrow.int8(), pyarrow.string()),
        "large strings": pyarrow.large_string(),
    }
    arrays = {name: pyarrow.array(values, kinds.get(form)) for name, values in columns.items()}
    table = pyarrow.table(dict(reversed(arrays.items())) if form == "reversed" else arrays)
    pyarrow.parquet.write_table(table, tmp_path / "all.parquet", **saving)
    assert read(tmp_path)[0] == {"a.jpg": ("train", ['A "café", wet']), "b.jpg": ("test", ["007"])}


@pytest.mark.parametrize(
    "references",
    [
        {
            "captions_val2017.json": {
                "images": [{"id": 41 + n} for n in range(3)],
                "annotations": [
                    {"image_id": 41 + n, "caption": sentence(one)} for n, one in enumerate(THINGS)
                ],
            }
        },
        {
            "refs.json": [
                {"image": f"val2014/COCO_val2014_0000000000{41 + n}.jpg", "caption": [sentence(one)]}
                for n, one in enumerate(THINGS)
            ]
        },
        {
            "stems.csv": "image,caption\n"
            + "".join(f"{41 + n}.jpg,{sentence(one)}\n" for n, one in enumerate(THINGS))
        },
        {
            "dataset_shelf.json": {
                "images": [
                    {
                        "filename": f"{one}.tif",
                        "imgid": 41 + n,
                        "split": ["val", "test"][n % 2],
                        "sentences": [{"raw": sentence(one)}],
                    }
                    for n, one in enumerate(THINGS)
                ]
            }
        },
    ],
    ids=lambda files: next(iter(files)),
)
def test_score_needs_neither_splits_nor_file_names(references, tmp_path):
    data = write(tmp_path, references)
    scores = caption.score(
        results(tmp_path, {41 + n: sentence(one) for n, one in enumerate(THINGS)}), data, meteor=False
    )
    assert (scores["images"], scores["bleu4"]) == (3, pytest.approx(100))
    with pytest.raises(CaptionError, match="match no image"):
        caption.score(results(tmp_path, {7: "a dog"}), data)


@pytest.mark.parametrize(
    "texts", [("一只 黄色 的 猫 趴在 书架 上", "两个 孩子 在 院子 里 放 风筝"), tuple(map(sentence, THINGS))]
)
def test_sides_that_are_segmented_differently_never_give_a_silent_zero(texts, tmp_path):
    data = write(tmp_path, {"refs.json": {f"{n}.jpg": text for n, text in enumerate(texts)}})
    found = results(tmp_path, {f"{n}.jpg": text.replace(" ", "") for n, text in enumerate(texts)})
    with pytest.warns(CaptionWarning, match="scored by character"):
        assert caption.score(found, data)["bleu4"] == pytest.approx(100)
    with pytest.warns(CaptionWarning, match="--tokeniser character"):
        assert caption.score(found, data, tokeniser="space")["bleu4"] < 1


@pytest.mark.filterwarnings("error::caption.errors.CaptionWarning")
def test_an_untrained_models_captions_are_not_taken_for_characters():
    references = [["a brown dog runs through water"], ["children playing football outside"]]
    assert metrics.score_captions(["a", "a a"], references)["bleu4"] < 1


def test_other_languages(monkeypatch):
    monkeypatch.setattr(metrics, "meteor_score", lambda *_: 1.0)
    turkish = (
        ["iki kedi ılık sütü içiyor", "ışık ince perdeden odaya giriyor"],
        [["İki kedi ılık sütü içiyor"], ["Işık ince perdeden odaya giriyor"]],
    )
    hindi = (
        ["लाल गेंद छत पर रखी है।", "बड़ी बतख झील में सोती है।"],
        [["पीली पतंग छत पर पड़ी है।"], ["छोटी नाव झील में तैरती है।"]],
    )
    german = ["ein Hund"] * 8, [["Ein Hund springt in einen See"]] * 8
    for texts, bleu in ((turkish, 90), (hindi, 50), (german, 13.53)):
        with pytest.warns(CaptionWarning, match="METEOR is left out.*English"):
            scores = caption.score_captions(*texts, meteor=True)
        assert scores["bleu1"] == pytest.approx(bleu, abs=0.01) and "meteor" not in scores
    assert "meteor" in caption.score_captions(["a dog"] * 8, [["A dog jumps into the lake"]] * 8, meteor=True)


def test_nltks_bleu_has_its_own_name_and_differs_on_short_captions():
    from nltk.translate.bleu_score import corpus_bleu

    texts, references = ["A dog runs on the grass.", "Two"], [["A dog runs on the sand."], ["Two men", "Men"]]
    tokens = (
        [["a", "dog", "runs", "on", "the", "grass", "."], ["two"]],
        [[["a", "dog", "runs", "on", "the", "sand", "."]], [["two", "men"], ["men"]]],
    )
    scores = caption.score_captions(texts, references, "nltk")
    assert scores["nltk_bleu4"] == pytest.approx(100 * corpus_bleu(tokens[1], tokens[0])) != scores["bleu4"]
    assert "nltk_bleu4" not in caption.score_captions(texts, references)
