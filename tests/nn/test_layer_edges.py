"""What comparing with PyTorch cannot show: random layers, masked rows and errors."""

import math

import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn
from tinygrad_mlp.nn.utils import rnn


@pytest.mark.parametrize("floats", [False, True])
def test_a_query_with_no_keys_gives_no_nan(floats):
    mask = tg.tensor([[True] * 3, [False, True, False]])
    mask = tg.where(mask, -math.inf, 0.0) if floats else mask
    layer, x = nn.TransformerEncoderLayer(4, 2, 8), tg.randn(3, 2, 4, requires_grad=True)
    out, weights = layer.self_attn.eval()(x, x, x, mask)
    assert not weights[0].any() and not out[:, 0].any()
    layer(x, src_key_padding_mask=mask).sin().sum().backward()
    assert all(t.grad.isfinite().all() for t in (x, *layer.parameters()))


def test_is_causal_stands_in_for_the_mask():
    model, x = nn.Transformer(4, 2, 1, 1, 8).eval(), tg.randn(3, 4)
    masked = model(x, x, tgt_mask=model.generate_square_subsequent_mask(3))
    assert tg.allclose(model(x, x, tgt_is_causal=True), masked)
    assert not tg.allclose(model(x, x), masked)


def test_padding_never_reaches_a_packed_sequence():
    layer, x = nn.LSTM(2, 3, bidirectional=True), tg.randn(4, 2, 2)
    x[2:, 0] = math.nan
    out, (h, _) = layer(rnn.pack_padded_sequence(x.requires_grad_(), [2, 4], enforce_sorted=False))
    assert_allclose(h[:, 0].tolist(), layer(x[:2, 0])[1][0].tolist(), atol=1e-6)
    out.data.sum().backward()
    assert all(t.grad.isfinite().all() for t in (x, *layer.parameters()))


def test_a_recurrent_layer_drops_between_its_layers_only():
    x = tg.ones(3, 2, 2)
    one, two = nn.GRU(2, 4, dropout=0.5), nn.GRU(2, 4, 2, dropout=0.5)
    assert tg.equal(one(x)[0], one(x)[0]) and not tg.equal(two(x)[0], two(x)[0])
    assert two(x)[0].all() and tg.equal(two(x)[1][0], two.eval()(x)[1][0])


def test_per_example_gradients_of_a_recurrent_layer():
    layer, x = nn.LSTM(2, 3).double(), tg.randn(4, 5, 2).double()
    params = {name: p.detach() for name, p in layer.named_parameters()}
    slope = tg.grad(lambda p, x: tg.functional_call(layer, p, x)[0].sum())
    found = tg.vmap(slope, (None, 1))(params, x)["weight_hh_l0"].sum(0)
    assert_allclose(found.tolist(), slope(params, x)["weight_hh_l0"].tolist())


@pytest.mark.parametrize(
    ("layer", "shape", "kept"),
    [
        (nn.Dropout1d, (40, 50, 3), 2),
        (nn.Dropout1d, (2000, 3), 1),
        (nn.Dropout2d, (40, 50, 2, 2), 2),
        (nn.Dropout3d, (2000, 2, 1, 2), 1),
        (nn.FeatureAlphaDropout, (40, 50, 3), 2),
    ],
)
def test_whole_channels_are_dropped(layer, shape, kept):
    channels = layer(0.25)(tg.ones(shape)).flatten(kept)
    assert (channels == channels[..., :1]).all()
    assert (channels == channels.min()).float().mean().item() == pytest.approx(0.25, abs=0.03)


def test_alpha_dropout_keeps_the_mean_and_the_variance():
    out = nn.AlphaDropout(0.3)(tg.randn(50_000))
    assert_allclose([out.mean().item(), out.var().item()], [0, 1], atol=0.02)


def test_rrelu_draws_its_slopes():
    slopes = -nn.RReLU(0.1, 0.3)(-tg.ones(1000))
    assert_allclose([slopes.min().item(), slopes.max().item()], [0.1, 0.3], atol=0.005)


def test_a_hard_gumbel_softmax_draws_categories_with_the_soft_gradient():
    logits, grads = tg.tensor([[0.2], [0.0], [0.8]]).log().repeat(1, 5000).requires_grad_(), []
    for hard in False, True:
        tg.manual_seed(0)
        draws = F.gumbel_softmax(logits, 0.5, hard, dim=0)
        grads += tg.autograd.grad(draws[0].sum(), logits)
    assert draws.unique().tolist() == [0, 1] and tg.equal(*grads) and grads[0].any()
    assert_allclose(draws.mean(1).tolist(), [0.2, 0, 0.8], atol=0.02)


def test_sparse_init():
    assert (nn.init.sparse_(tg.ones(10, 4), 0.25) == 0).sum(0).tolist() == [3] * 4


def test_functions_that_work_in_place():
    x = tg.tensor([-2.0, 3.0])
    assert F.threshold_(F.leaky_relu_(x, 0.5), -1, 7) is x and x.tolist() == [7, 3]


@pytest.mark.parametrize(
    "call",
    [
        "F.interpolate(x, scale_factor=1)",
        "F.interpolate(x, 2, mode='area')",
        "F.pixel_shuffle(x, 1)",
        "F.channel_shuffle(x, 1)",
        "F.unfold(x, 1)",
        "F.fold(x[0], (1, 2), 1)",
        "F.adaptive_max_pool2d(x, 2)",
    ],
)
def test_a_result_never_shares_the_inputs_memory(call):
    x = tg.ones(1, 2, 2, 2)
    eval(call).zero_()
    assert x.all()


def test_a_point_far_outside_the_image_reads_nothing():
    image = tg.full((1, 1, 2, 2), math.inf)
    assert F.grid_sample(image, [[[[1e30, 0.0], [0.0, -9.0]]]]).tolist() == [[[[0, 0]]]]


MISTAKES = {
    "nn.LSTM(3, 4)(ones(5, 2, 4))": r"\(length, batch, 3\)",
    "nn.LSTM(3, 4)(ones(5, 2, 3), ones(1, 2, 4))": r"a pair \(h, c\)",
    "nn.GRU(3, 4, batch_first=True)(ones(5, 2, 3), ones(1, 2, 4))": r"\(1, 5, 4\), not \(1, 2, 4\)",
    "nn.RNN(3, 4)(ones(0, 2, 3))": "at least one step",
    "nn.LSTM(3, 4, proj_size=4)": "larger hidden_size",
    "nn.RNNCell(3, 4, nonlinearity='rleu')": "Did you mean 'relu'",
    "rnn.pack_padded_sequence(ones(3, 2, 1), [1, 2])": "enforce_sorted=False",
    "rnn.pack_padded_sequence(ones(3, 2, 1), [4, 2])": "from 1 to 3",
    "rnn.pack_padded_sequence(ones(3, 2, 1), [2, 2, 1])": "batch_first",
    "nn.MultiheadAttention(5, 2)": "must divide",
    "nn.MultiheadAttention(4, 2)(ones(2, 3, 4), ones(2, 5, 4), ones(2, 5, 4))": "batch_first",
    "nn.TransformerEncoderLayer(4, 2, 4)(ones(2, 3, 4), ones(3, 3))": r"must have \(2, 2\)",
    "nn.TransformerEncoderLayer(4, 2, 4)(ones(2, 4), ones(2, 2).long())": "boolean or floats",
    "nn.ConvTranspose1d(1, 1, 2, 2, output_padding=2)(ones(1, 3))": "less than stride",
    "nn.ConvTranspose1d(1, 1, 2, 2)(ones(1, 3), [8])": "out of reach",
    "nn.ConvTranspose2d(3, 1, 2)(ones(1, 2, 3, 3))": "in_channels",
    "F.fold(ones(4, 3), 3, 2)": r"channels \* 4, 4",
    "F.interpolate(ones(1, 1, 2))": "either size or scale_factor",
    "F.interpolate(ones(1, 2, 2), 4, mode='bilinear')": "2 more axes",
    "F.interpolate(ones(1, 2, 2), 4, align_corners=True)": "no align_corners",
    "F.grid_sample(ones(1, 1, 2, 2), ones(1, 2, 2, 3))": r"columns, 2\)",
    "F.max_unpool1d(ones(1, 1), [[2]], 2)": "output_size",
    "nn.InstanceNorm1d(2)(ones(3, 2, 1))": "several values",
    "nn.EmbeddingBag(3, 2)([0, 1, 2], [1, 2])": "start at 0",
    "nn.EmbeddingBag(3, 2)([0, 1, 2])": "without offsets",
    "F.ctc_loss(ones(3, 1, 2), [[1]], [4], [1])": "input_lengths must be from 0 to 3",
    "F.gaussian_nll_loss(ones(2), ones(2), -1.0)": "not negative",
    "F.glu(ones(3))": "even",
}


@pytest.mark.parametrize("code", MISTAKES)
def test_mistakes(code):
    with pytest.raises((TypeError, ValueError), match=MISTAKES[code]):
        eval(code, {"nn": nn, "F": F, "rnn": rnn, "ones": tg.ones})


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_write_to_the_flattened_result_of_a_convolution_reaches_it(kind):
    layer = kind(2, 3, 2, padding=1)
    features = layer(tg.randn(2, 2, 3, 3)).relu()
    features.flatten(1)[:] = 7
    assert (features == 7).all()
