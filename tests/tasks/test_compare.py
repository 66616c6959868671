from render.browser import drive
from support import TINY

import caption


def test_seeds_are_grouped_and_the_report_works_in_a_browser(runs, scenes, tmp_path):
    again = caption.train(scenes, tmp_path / "soft-1", seed=1, **TINY).folder
    report = caption.compare([runs["soft"], runs["hard"], again], scenes, tmp_path / "report.html")
    soft, hard = report.groups
    assert (soft.name, soft.seeds, hard.mode) == ("soft", [0, 1], "argmax")
    alone = [caption.evaluate(run, scenes, meteor=False).scores["cider"] for run in (runs["soft"], again)]
    assert abs(soft.metrics["cider"][0] - sum(alone) / 2) < 1e-6
    assert report.settings["readout"] == ["soft", "hard"] and "seed" not in report.settings
    assert all((tmp_path / f"report.{suffix}").stat().st_size for suffix in ("md", "tex", "csv"))
    drive(tmp_path / "report.html")


def test_a_model_does_not_differ_from_itself(runs, scenes, tmp_path):
    (difference,) = caption.compare([runs["soft"]] * 2, scenes, tmp_path / "report.html").differences
    assert all(change == 0 and p > 0.05 for change, _, _, p in difference.metrics.values())
