"""Accuracy reads the output as the loss does, however the loss is spelled."""

import functools

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.training.jobs import fit
from tinygrad_mlp import nn, optim

RNG = np.random.default_rng(0)
LABELS, YES = RNG.integers(0, 4, 20), RNG.integers(0, 2, 20)
MANY, STEPS = RNG.integers(0, 2, (20, 4)), RNG.integers(0, 4, (20, 4))  # as many steps as classes
HOT, STEPS_HOT = np.eye(4)[LABELS], np.eye(4)[STEPS]
SIGNS, LATE = 2 * YES - 1, np.arange(20) >= 12


class Echo(nn.Module):
    def __init__(self, last=lambda x: x):
        self.gain, self.last = nn.Parameter(tg.ones(())), last

    def forward(self, x):
        return self.last(x * self.gain)


def accuracy(loss, outputs, targets, model=None, size=6, **settings):
    model = model or Echo()
    data = iter([(outputs[i : i + size], targets[i : i + size]) for i in range(0, 20, size)])
    settings |= {"optimizer": optim.SGD(model.parameters(), lr=0), "validation": (outputs, targets)}
    history = fit(model, data, loss=loss, metrics="accuracy", **settings)
    assert history["accuracy"] == history["val_accuracy"]
    return history["accuracy"][0]


def bce_by_hand(p, t):
    return -(t * p.log() + (1 - t) * (1 - p).log()).mean()


def bce_where_known(logits, t):
    each = F.binary_cross_entropy_with_logits(logits, t.clamp(min=0), reduction="none")
    return (each * (t >= 0)).mean()


class Focal(nn.Module):
    def forward(self, logits, target):
        each = F.cross_entropy(logits, target, reduction="none", ignore_index=2)
        return ((1 - (-each).exp()) ** 2 * each).mean()


def wrapped(loss):
    return lambda output, target: loss(output, target)


ce, bce, logit_bce = F.cross_entropy, F.binary_cross_entropy, F.binary_cross_entropy_with_logits
# Outputs that are right, but barely: a wrong threshold or axis shows.
LOGITS, CHANCES = 0.2 * SIGNS[:, None], 0.4 + 0.2 * YES[:, None]
SCORES, STEP_SCORES = 0.2 + 0.2 * HOT, 0.2 + 0.2 * STEPS_HOT
BUT_2 = np.where(LABELS[:, None] == 2, np.roll(SCORES, 1, 1), SCORES)
PERFECT = {
    "logits": (logit_bce, LOGITS, YES),
    "bool targets": (logit_bce, LOGITS, YES == 1),
    "flat logits": (logit_bce, LOGITS[:, 0], YES[:, None]),
    "pos_weight": (nn.BCEWithLogitsLoss(pos_weight=tg.tensor(9.0)), LOGITS, YES),
    "smoothed": (lambda o, t: logit_bce(o, t * 0.8 + 0.1), LOGITS, YES),
    "sigmoid in the loss": (lambda o, t: bce(o.sigmoid(), t), LOGITS, YES),
    "probabilities": (bce, CHANCES, YES),
    "by hand": (bce_by_hand, CHANCES[:, 0], YES),
    "clamped": (lambda p, t: bce_by_hand(p.clamp(1e-6, 1 - 1e-6), t), CHANCES[:, 0], YES),
    "squared error": (F.mse_loss, CHANCES, YES),
    "absolute error": (F.l1_loss, CHANCES, YES),
    "soft answers": (bce, CHANCES, 0.1 + 0.8 * YES),
    "hinge": (lambda o, t: (1 - o[:, 0] * t).relu().mean(), LOGITS, SIGNS),
    "hinge on 0 and 1": (lambda o, t: (1 - o[:, 0] * (2 * t - 1)).relu().mean(), LOGITS, YES),
    "signs": (F.mse_loss, LOGITS, SIGNS),
    "several labels": (logit_bce, 0.4 * MANY - 0.2, MANY),
    "several probabilities": (nn.BCELoss(), 0.4 + 0.2 * MANY, MANY),
    "several by distance": (F.mse_loss, 0.4 + 0.2 * MANY, MANY),
    "some unknown": (bce_where_known, 0.4 * MANY - 0.2, np.where(LATE[:, None], -1, MANY)),
    "classes": (ce, SCORES, LABELS),
    "float labels in a column": (ce, SCORES, LABELS[:, None] * 1.0),
    "two classes": (ce, np.eye(2)[YES], YES == 1),
    "log-probabilities": (F.nll_loss, np.log(SCORES), LABELS),
    "class probabilities": (lambda p, t: F.nll_loss(p.log(), t), SCORES, LABELS),
    "padding": (ce, SCORES, np.where(LATE, -100, LABELS)),
    "other padding": (nn.CrossEntropyLoss(ignore_index=255), SCORES, np.where(LATE, 255, LABELS)),
    "ignored class": (functools.partial(ce, ignore_index=2), BUT_2, LABELS),
    "a module": (Focal(), BUT_2, LABELS),
    "selected rows": (lambda o, t: ce(o[t != 2], t[t != 2]), BUT_2, LABELS),
    "one-hot": (ce, SCORES, HOT),
    "soft": (nn.CrossEntropyLoss(label_smoothing=0.1), SCORES, 0.1 + 0.6 * HOT),
    "one-hot by hand": (lambda p, t: -(t * p.log()).sum(1).mean(), SCORES, HOT),
    "one-hot by distance": (F.mse_loss, SCORES, HOT),
    "divergence": (nn.KLDivLoss(reduction="batchmean"), np.log(SCORES), 0.1 + 0.6 * HOT),
    "classes first": (ce, STEP_SCORES.transpose(0, 2, 1), STEPS),
    "classes last": (lambda o, t: ce(o.transpose(1, 2), t), STEP_SCORES, STEPS),
    "flattened": (lambda o, t: ce(o.reshape(-1, 4), t.flatten()), STEP_SCORES, STEPS),
    "one-hot steps": (lambda o, t: ce(o.mT, t.mT), STEP_SCORES, STEPS_HOT),
}


@pytest.mark.parametrize("name", PERFECT)
def test_a_perfect_model_scores_1_and_its_opposite_0(name):
    loss, outputs, targets = PERFECT[name]
    assert accuracy(loss, outputs, targets) == accuracy(wrapped(loss), outputs, targets) == 1
    assert accuracy(loss, outputs.min() + outputs.max() - outputs, targets) == (
        pytest.approx(0, abs=0.4) if outputs is BUT_2 else 0
    )


@pytest.mark.usefixtures("pure_steps")
@pytest.mark.parametrize("name", ["logits", "some unknown", "ignored class", "one-hot steps"])
def test_and_so_it_does_in_native_code(name):
    assert accuracy(*PERFECT[name], size=10, compile=True) == 1


def test_the_last_layer_says_what_a_loss_cannot():
    def dice(p, t):
        return 1 - (p * t).sum() / (p + t).sum()

    assert accuracy(dice, 0.4 * MANY - 0.2, MANY, Echo(tg.sigmoid)) == 1
    assert accuracy(bce, SCORES, HOT, Echo(nn.Softmax(1))) == 1


def test_ignored_labels_count_neither_way():
    wrong_at_first = np.where(np.arange(20)[:, None] < 3, 1 - SCORES, SCORES)
    assert accuracy(wrapped(ce), wrong_at_first, np.where(LATE, -100, LABELS)) == 9 / 12


@pytest.mark.parametrize(
    ("reason", "loss", "outputs", "targets"),
    [
        ("each label as a place", lambda o, t: ce(o, t - 1), SCORES, LABELS + 1),
        ("each label as a place", lambda o, t: ce(o[:, :-1].mT, t[:, 1:]), STEP_SCORES, STEPS),
        ("each label as a place", lambda o, t: ce(-o, t), -SCORES, LABELS),
        ("logits, probabilities", lambda o, t: bce(o.exp(), t), np.log(CHANCES), YES),
        ("logits, probabilities", lambda o, t: bce(1 - o, t), 1 - CHANCES, YES),
        ("not all targets", F.mse_loss, LABELS * 1.0, LABELS),
        ("later ones", F.mse_loss, SCORES, np.where(LATE[:, None], MANY, HOT)),
    ],
)
def test_what_cannot_be_read_is_refused(reason, loss, outputs, targets):
    with pytest.raises(ValueError, match=f"'accuracy' is ambiguous.*{reason}"):
        accuracy(loss, outputs, targets)


def test_asking_the_loss_leaves_its_state_alone():
    class Tracking(nn.Module):
        def __init__(self):
            self.register_buffer("largest", tg.zeros(()))

        def forward(self, output, target):
            self.largest.copy_(tg.maximum(self.largest, output.detach().max()))
            return logit_bce(output, target)

    loss = Tracking()
    assert accuracy(loss, LOGITS, YES) == 1
    assert loss.largest.item() == pytest.approx(0.2)


def test_an_output_of_several_parts_is_refused():
    with pytest.raises(ValueError, match=r"ambiguous.*a tuple"):
        accuracy(lambda o, t: ce(o[0], t), SCORES, LABELS, Echo(lambda x: (x, x)))
