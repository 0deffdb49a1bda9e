import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim
from tinygrad_mlp.optim import swa_utils


@pytest.mark.parametrize(
    ("settings", "weight", "statistic"),
    [
        ({}, 3, 6),
        ({"use_buffers": True}, 3, 3),
        ({"avg_fn": swa_utils.get_ema_avg_fn(0.5)}, 3.75, 6),
        ({"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5), "use_buffers": True}, 3.75, 3.75),
    ],
)
@pytest.mark.parametrize("prepare", [lambda f: f, tg.compile(strict="pure")])
def test_the_average_of_three_models(settings, weight, statistic, prepare):
    model = nn.BatchNorm1d(1)
    averaged = swa_utils.AveragedModel(model, **settings)
    update = prepare(lambda: averaged.update_parameters(model))
    for value in 1, 2, 6:
        model.weight.data.fill_(value), model.running_mean.fill_(value)
        update()
    found = averaged.module.weight, averaged.module.running_mean, averaged.n_averaged
    assert [x.item() for x in found] == [weight, statistic, 3]


def test_statistics_are_measured_afresh():
    model = nn.Sequential(nn.BatchNorm1d(1)).eval()
    model[0].running_mean.fill_(9)
    swa_utils.update_bn([(tg.tensor([[0.0], [2.0]]), None), tg.tensor([[4.0], [6.0]])], model)
    assert (model[0].running_mean.item(), model[0].momentum, model[0].training) == (3, 0.1, False)


def test_the_rate_moves_to_its_goal():
    scheduler = optim.swa_utils.SWALR(optim.SGD([nn.Parameter([0.0])], lr=1), 0.2, 4, "linear")
    rates = [scheduler.step() or scheduler.get_last_lr()[0] for _ in range(5)]
    assert rates == pytest.approx([0.8, 0.6, 0.4, 0.2, 0.2])
