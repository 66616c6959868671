import numpy as np
import pytest

from caption.errors import CaptionError
from caption.scoring.bootstrap import METRICS, intervals, paired_test
from caption.scoring.metrics import ImageStatistics, image_statistics, score_captions


def simulated(rng, images, skill=1.0):
    quality = skill * rng.beta(4, 4, images)
    guesses = rng.integers(6, 15, images)[:, None] - np.arange(4)
    matches = rng.binomial(guesses, quality[:, None] ** np.arange(1, 5))
    cider = rng.gamma(1.5, 70 * quality)
    return ImageStatistics(
        matches, guesses, guesses[:, 0] + rng.integers(-1, 4, images), 100 * quality, cider
    )


def test_a_group_scores_the_mean_of_its_runs(corpus):
    candidates, references = corpus
    runs = [candidates, candidates[::-1]]
    result = intervals([image_statistics(run, references) for run in runs])
    for name, (value, low, high) in result.items():
        assert value == pytest.approx(np.mean([score_captions(run, references)[name] for run in runs]))
        assert low < value < high


def test_a_model_does_not_differ_from_itself(corpus):
    run = image_statistics(*corpus)
    assert paired_test([run], [run, run, run]) == dict.fromkeys(METRICS, (0, 0, 0, 1))


def test_intervals_match_the_standard_error_and_are_seeded():
    run = simulated(np.random.default_rng(0), 1500)
    _, low, high = intervals([run])["cider"]
    assert high - low == pytest.approx(2 * 1.96 * run.cider.std() / 1500**0.5, rel=0.06)
    assert intervals([run], 50) == intervals([run], 50) != intervals([run], 50, seed=1)


def test_coverage_and_false_alarms():
    rng = np.random.default_rng(0)
    truth = simulated(rng, 400_000).scores()
    covered, alarms = [], []
    for seed in range(400):
        a, b = simulated(rng, 300), simulated(rng, 300)
        covered.append([low <= truth[m] <= high for m, (_, low, high) in intervals([a], 500, seed).items()])
        alarms.append([p < 0.05 for *_, p in paired_test([a], [b], 500, seed).values()])
    print("coverage", np.mean(covered), np.mean(covered, axis=0), "false alarms", np.mean(alarms))
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.035)
    assert np.mean(alarms) == pytest.approx(0.05, abs=0.025)


def test_a_real_difference_is_found():
    rng = np.random.default_rng(0)
    for difference, low, high, p in paired_test([simulated(rng, 500)], [simulated(rng, 500, 0.7)]).values():
        assert 0 < low < difference < high and p < 0.01


def test_bad_groups():
    rng = np.random.default_rng(0)
    with pytest.raises(CaptionError, match="same images"):
        paired_test([simulated(rng, 5)], [simulated(rng, 6)])
    with pytest.raises(CaptionError, match="no runs"):
        intervals([])
