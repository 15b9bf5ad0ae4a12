"""Simulates studies to see how often a 95% interval holds the true value. `-s` prints the table."""

import numpy as np
import pytest
from scipy import stats

from prep.core.plan import Label
from train.config.targets import Targets
from train.score.dice import CaseScores, pooled, summarise, uncertainty
from train.score.intervals import cohort_means, estimates, intervals

TRIALS = 3000
PATIENTS = (3, 5, 10, 20, 100)


# Each draws patients × scans × structures × trials, and returns that with the true mean.
def skewed(random, patients):
    return random.beta(8, 2, (patients, 1, 1, TRIALS)), 0.8


def very_skewed(random, patients):
    return random.beta(3, 0.6, (patients, 1, 1, TRIALS)), 3 / 3.6


def several_scans(random, patients):
    """Draws one to four scans of each patient, which are much alike."""
    own, true = skewed(random, patients)
    dice = random.beta(40 * own, 40 * (1 - own), (patients, 4, 1, TRIALS))
    scans = random.integers(1, 5, own.shape)
    return np.where(np.arange(4)[:, None, None] < scans, dice, np.nan), true


def rare_label(random, patients):
    """Draws two easy labels, and a hard one that a tenth of the patients have, or at least two."""
    dice = random.beta([[18], [18], [4]], 2, (patients, 1, 3, TRIALS))
    dice[max(2, patients // 10) :, :, 2] = np.nan
    return dice, (0.9 + 0.9 + 4 / 6) / 3


def means_of(dice):
    patients = np.arange(len(dice)).repeat(dice.shape[1]).astype(str)
    return cohort_means(dice.reshape(len(patients), *dice.shape[2:]), patients, slice(None))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("draw", [skewed, very_skewed, several_scans, rare_label])
def test_an_interval_holds_the_true_value_in_92_to_98_percent_of_trials(draw, paired):
    random, held = np.random.default_rng(0), []
    for patients in PATIENTS:
        dice, true = draw(random, patients)
        if paired:
            # The second model keeps nine tenths of the first's Dice, and its loss is skewed too.
            kept = random.beta(18, 2, (patients, 1, *dice.shape[2:]))
            low, high = intervals(means_of(dice), means_of(dice * kept))
            true *= 0.1
        else:
            low, high = intervals(means_of(dice))
        held.append(100 * np.mean((low[-1] <= true) & (true <= high[-1])))
    print(f"\n{draw.__name__}, {'difference' if paired else 'mean'}: {np.round(held, 1)}")
    assert min(held) >= 92 and max(held) <= 98


def estimate(scores, patients=None, minus=None, ceiling=1):
    def means(values):
        names = patients or list(map(str, range(len(values))))
        return cohort_means(np.reshape(values, (-1, 1, 1)), names, slice(1))

    return estimates(means(scores), None if minus is None else means(minus), [ceiling])[0][0]


def test_symmetric_scores_get_students_interval_and_their_spread():
    found = estimate([10.0, 11, 12, 13, 14, np.nan], ceiling=np.inf)
    expected = stats.ttest_1samp([10, 11, 12, 13, 14], 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert (found.mean, found.count, found.median, found.q1, found.q3) == (12, 5, 12, 11, 13)
    assert found.sd == pytest.approx(2.5**0.5)


def test_more_scans_of_the_same_patients_narrow_nothing_and_differences_are_paired():
    scores = np.random.default_rng(0).beta(8, 2, 20)
    alone, copied = estimate(scores), estimate(scores.repeat(9), [str(n // 9) for n in range(180)])
    assert (copied.low, copied.high, copied.count) == pytest.approx((alone.low, alone.high, 180))
    gain = estimate(scores, minus=scores - 0.01)
    assert (gain.low, gain.mean, gain.high) == pytest.approx((0.01,) * 3)
    assert estimate(scores[:3], ["p"] * 3).low is None


def test_a_structure_that_is_always_missed_may_still_be_found_in_others():
    found = estimate([0.0] * 3)
    expected = stats.binomtest(0, 3).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_held_out_scores_say_how_uncertain_they_are_and_name_no_patient():
    targets = Targets((Label(0, "background"), Label(1, "a")), None, {})
    folds = [
        summarise([CaseScores(f"{n}{s}", {1: dice}, {}, f"Doe {n}") for s in "ba"], targets, 2)
        for n, dice in enumerate((0.7, 0.8, 0.9))
    ]
    assert "one patient, so it has no interval" in uncertainty(folds[0])
    scores = pooled(folds, targets)
    assert [case.patient for case in scores.cases] == ["0a", "0a", "1a", "1a", "2a", "2a"]
    dice = estimate([0.7, 0.8, 0.9])
    assert uncertainty(scores) == f"Its 95% interval is {dice.low:.3f} to 1.000, from 3 patients."
