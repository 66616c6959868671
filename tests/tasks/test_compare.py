import json

from render.browser import drive
from support import TINY

import caption


def test_seeds_are_grouped_and_the_report_works_in_a_browser(runs, scenes, tmp_path):
    again = caption.train(scenes, tmp_path / "soft-1", seed=1, **TINY).folder
    caption.evaluate(runs["hard"], scenes, output=tmp_path / "other.json", meteor=False)
    models = [runs["soft"], runs["hard"], tmp_path / "other.json", again]
    report = caption.compare(models, scenes, tmp_path / "report.html")
    soft, hard, other = report.groups
    assert (other.name, other.metrics) == ("other", hard.metrics) and report.differences[2].metrics["cider"][
        0
    ] == 0
    assert (soft.name, soft.seeds, hard.mode) == ("soft", [0, 1], "argmax")
    alone = [caption.evaluate(run, scenes, meteor=False).scores["cider"] for run in (runs["soft"], again)]
    assert abs(soft.metrics["cider"][0] - sum(alone) / 2) < 1e-6
    assert report.settings["readout"] == ["soft", "hard", None] and "seed" not in report.settings
    assert all((tmp_path / f"report.{suffix}").stat().st_size for suffix in ("md", "tex", "csv"))
    drive(tmp_path / "report.html")


def test_a_model_does_not_differ_from_itself(runs, scenes, tmp_path):
    (difference,) = caption.compare([runs["soft"]] * 2, scenes, tmp_path / "report.html").differences
    assert all(change == 0 and p > 0.05 for change, _, _, p in difference.metrics.values())


def test_results_files_alone_are_compared_and_one_that_lacks_images_is_refused(run, scenes, tmp_path):
    examples = caption.read_dataset(scenes).splits["test"]
    for name, texts in {
        "right": [one.captions[0] for one in examples],
        "few": ["A <b>shape</b>."] * 4,
    }.items():
        rows = [
            {"image_id": one.image_id, "caption": text} for one, text in zip(examples, texts, strict=False)
        ]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    command = [
        "compare",
        tmp_path / "few.json",
        tmp_path / "right.json",
        "--data",
        scenes,
        "--out",
        tmp_path / "r.html",
    ]
    assert "no caption for 2 of the 6 images" in run(*command, code=1).err
    done = run(*command, "--limit", "4", "--beam", "2")
    assert "CIDEr ahead of few" in done.out and "No effect from --beam" in done.err
