"""The built-in losses, and what guards a user's own."""

import numpy as np
import pytest
from keras import ops

from prep.core.findings import UsageError
from prep.core.plan import Label
from prep.core.storage import Storage
from tests.train.own_code import careless
from train.backend.startup import find_backend
from train.config.settings import LOSSES, read_settings
from train.config.targets import Targets
from train.config.user_code import allow
from train.model.loss import sample_losses
from train.model.other_losses import loss_named
from train.model.probe import examine_loss

TARGETS = Targets((Label(0, "background"), Label(1, "Liver"), Label(4, "tumour")), None, {})


def line(name, label, chances, weights=None):
    """The loss of a row of voxels, each with its chance of being class 1."""
    label = np.reshape(label, (1, -1, 1, 1))
    logits = np.log(np.stack([np.subtract(1, chances), chances], -1)).reshape(*label.shape, 2)
    return float(
        sample_losses(label, logits, np.ones(label.shape), loss=loss_named(name, weights))[0]
    )


def test_each_built_in_loss_is_its_formula():
    label, chances = [1, 0, 0, 0, 0] + [0] * 10, np.array([0.2, 0.5] + [0.1] * 13)
    right = np.where(label, chances, 1 - chances)
    entropy, dice = -np.log(right), 1 - 0.4 / (1 + chances.sum())
    rarity = np.where(label, 1, 14**-0.5)
    expected = {
        "dice-ce": entropy.mean() + dice,
        "focal": ((1 - right) ** 2 * entropy).mean() + dice,
        "tversky": entropy.mean() + 1 - 0.2 / (0.2 + 0.7 * 0.8 + 0.3 * chances[1:].sum()),
        "top-k": entropy[:2].mean() + dice,
        "weighted": np.average(entropy, weights=rarity) + dice,
    }
    assert {name: line(name, label, chances) for name in LOSSES} == pytest.approx(expected, 1e-4)
    by_class = (np.where(label, 3, 0.5) * entropy).mean() + dice
    assert line("dice-ce", label, chances, (0.5, 3.0)) == pytest.approx(by_class, 1e-4)


@pytest.mark.parametrize("regions", [None, ((0, 0), (1, 0), (0, 1))])
@pytest.mark.parametrize("loss", [*LOSSES, careless])
def test_no_loss_learns_from_ignored_voxels_or_from_a_label_that_is_not_annotated(loss, regions):
    random = np.random.default_rng(0)
    weight = random.random((2, 6, 5, 4)) < 0.5
    label = random.integers(2, size=weight.shape) * weight
    logits = random.normal(size=(*weight.shape, 2 if regions else 3)).astype("f4")
    unknown = np.array([[0, 0, 1], [0, 0, 0]], "f4")
    function = loss_named(allow(loss))

    def measured(logits):
        def total(given):
            losses = sample_losses(label, given[0], weight, regions, False, unknown, function)
            return ops.sum(losses), losses

        losses, (gradient,) = find_backend().gradients(total, [ops.convert_to_tensor(logits)])
        return np.asarray(losses), np.asarray(gradient)

    hidden = np.repeat(~weight[..., None], logits.shape[-1], -1)
    hidden[0, ..., -1] = True
    losses, gradient = measured(logits)
    assert np.isfinite(gradient).all() and gradient[~hidden].any() and not gradient[hidden].any()
    np.testing.assert_allclose(measured(logits + 9 * hidden)[0], losses, 1e-6)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda truth, logits: 0, r"called as f\(terms\).*TypeError"),
        (lambda terms: terms.y_pred, r"in line \d+ of .*test_losses.py: AttributeError"),
        (lambda terms: terms.overlap(), "gives 2 × 3 for logits of 2 × 32 × 32 × 32 × 3"),
        (lambda terms: ops.mean(ops.round(terms.probability)), "has no gradient"),
        (lambda terms: 1 / terms.output_sums(terms.target)[:, 1], "NaN or infinite"),
    ],
)
def test_a_wrong_loss_is_refused_before_training(function, said):
    with pytest.raises(UsageError, match=said):
        examine_loss("f", loss_named(allow(function)), TARGETS, find_backend().gradients)


def test_class_weights_name_labels_by_name_or_value():
    given = read_settings(Storage(), None, {"class_weights": {4: 3, "liver": 2}, "loss": "TopK"})
    assert TARGETS.output_weights(given.class_weights) == (1, 2, 3) and given.loss == "top-k"
    for wrong, said in (({"2": 1}, "learns background, Liver"), ({"1": 0, "4": 0}, "none would")):
        with pytest.raises(UsageError, match=said):
            TARGETS.output_weights(wrong)
    with pytest.raises(UsageError, match=r"no loss 'dice'\. Use dice-ce, weighted"):
        read_settings(Storage(), None, {"loss": "dice"})
