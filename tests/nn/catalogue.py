"""Layers and functions with any number of inputs and results, as text that PyTorch can run too.

A case makes a module ``m``, and calls it on random tensors ``x``, ``y``, ``z`` and ``w``.
"""

import itertools
import re
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.support.tree import leaves

LINE, IMAGE, VOLUME = (2, 4, 7), (2, 4, 4, 5), (2, 2, 3, 4, 3)
SPATIAL = {1: LINE, 2: IMAGE, 3: VOLUME}
STEPS, MEMORY = (3, 2, 4), (5, 2, 4)


class Case(NamedTuple):
    module: str
    shapes: tuple
    call: str

    @property
    def is_random(self):
        """In training."""
        return bool(re.search(r"Dropout|RReLU|gumbel|dropout=0\.\d", self.module + self.call))

    def __str__(self):
        return self.module.removeprefix("Identity()") + self.call.removeprefix("m(*xs)")

    def build(self, lib):
        names = {**vars(lib.nn), "lib": lib, "F": lib.nn.functional}
        return eval(self.module, names).double()

    def function(self, lib):
        """From the module and the inputs to a list of tensors."""
        names = {"lib": lib, "F": lib.nn.functional, "rnn": lib.nn.utils.rnn, "t": lib.tensor}
        arguments = ", ".join("xyzw"[: len(self.shapes)])
        run = eval(f"lambda m, {arguments}: {self.call.replace('*xs', arguments)}", names)
        return lambda m, *xs: [y for y in leaves(run(m, *xs)) if y is not None]

    def inputs(self, rng):
        return [rng.normal(size=shape) for shape in self.shapes]


def layer(module, *shapes, call="m(*xs)"):
    return Case(module, shapes, call)


def function(call, *shapes):
    return Case("Identity()", shapes, call)


def in_each_dimension(*modules, call="m(*xs)"):
    """``#`` is the number of spatial axes, and ``$`` the number of channels."""
    return [
        layer(
            module.replace("#", str(n)).replace("$", str(shape[1])),
            shape,
            call=call.replace("#", str(n)),
        )
        for module, (n, shape) in itertools.product(modules, SPATIAL.items())
    ]


PACKED = "rnn.pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)"
RECURRENT = [
    layer("RNN(4, 3)", STEPS),
    layer("RNN(4, 3, 2, 'relu', False, True)", STEPS, (2, 3, 3)),
    layer("GRU(4, 3, 2, bidirectional=True)", STEPS, (4, 2, 3)),
    layer("GRU(4, 3, bias=False)", (3, 4), (1, 3)),
    layer("LSTM(4, 3, 2, dropout=0.3, batch_first=True)", STEPS),
    layer(
        "LSTM(4, 3, 2, bidirectional=True, proj_size=2)",
        STEPS,
        (4, 2, 2),
        (4, 2, 3),
        call="m(x, (y, z))",
    ),
    layer("LSTM(4, 3, batch_first=True)", (3, 4), (1, 3), (1, 3), call="m(x, (y, z))"),
    layer(
        "LSTM(2, 3, bidirectional=True)",
        (5, 3, 2),
        (2, 3, 3),
        (2, 3, 3),
        call=f"m({PACKED}, (y, z))",
    ),
    layer("GRU(2, 3, 2)", (5, 3, 2), call=f"rnn.pad_packed_sequence(m({PACKED})[0], True, -1, 6)"),
    layer(
        "RNN(2, 3, batch_first=True)",
        (3, 2),
        (2, 2),
        call="rnn.unpack_sequence(m(rnn.pack_sequence([x, y]))[0])",
    ),
    layer("RNNCell(4, 3, nonlinearity='relu')", (2, 4), (2, 3)),
    layer("GRUCell(4, 3, False)", (4,)),
    layer("LSTMCell(4, 3)", (2, 4), (2, 3), (2, 3), call="m(x, (y, z))"),
    function("rnn.pad_sequence([x, y], True, 0.5, 'left')", (1, 2), (3, 2)),
]

PADDING = "t([[False, False, False, True, True], [False] * 5])"
CAUSAL = "lib.ones(3, 3).triu(1) > 0"
ATTENTION = [
    layer("MultiheadAttention(4, 2)", STEPS, MEMORY, call=f"m(x, y, y, {PADDING})"),
    layer(
        "MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, kdim=3, vdim=2)",
        STEPS,
        (5, 2, 3),
        (5, 2, 2),
        (4, 3, 5),
        call="m(x, y, z, attn_mask=w, average_attn_weights=False)",
    ),
    layer(
        "MultiheadAttention(4, 1, dropout=0.2, bias=False, batch_first=True)",
        (2, 3, 4),
        call=f"m(x, x, x, None, False, {CAUSAL}, is_causal=True)",
    ),
    layer(
        "MultiheadAttention(4, 2, add_zero_attn=True)",
        (3, 4),
        (5, 4),
        call=f"m(x, y, y, {PADDING}[0])",
    ),
    layer(
        "TransformerEncoderLayer(4, 2, 6, 0, 'gelu', norm_first=True)",
        MEMORY,
        call=f"m(x, None, {PADDING})",
    ),
    layer("TransformerDecoderLayer(4, 2, 6, 0, norm_first=True, bias=False)", STEPS, MEMORY),
    layer(
        "TransformerEncoder(TransformerEncoderLayer(4, 2, 6, batch_first=True, dropout=0.1), 2)",
        (2, 3, 4),
        call=f"m(x, {CAUSAL})",
    ),
    layer(
        "TransformerDecoder(TransformerDecoderLayer(4, 1, 6, 0), 1, LayerNorm(4))", (3, 4), (5, 4)
    ),
    layer(
        "Transformer(4, 2, 1, 1, 6, 0)",
        MEMORY,
        STEPS,
        call="m(x, y, tgt_mask=m.generate_square_subsequent_mask(3, dtype=x.dtype), "
        f"memory_key_padding_mask={PADDING})",
    ),
    function("F.scaled_dot_product_attention(x, y, y, enable_gqa=True)", (4, 3, 2), (2, 5, 2)),
]

CONVOLUTION = [
    layer("Conv3d(2, 3, 2, padding=(1, 0, 0))", VOLUME),
    *in_each_dimension("ConvTranspose#d($, 2, 3, 2, 1, 1)"),
    layer("ConvTranspose1d(4, 2, 9, 3, bias=False)", (4, 3), call="m(x, output_size=[17])"),
    layer("ConvTranspose2d(4, 6, (2, 3), (1, 2), (0, 2), (1, 0), 2, dilation=2)", IMAGE),
    layer("Unfold((2, 3), (2, 1), 1, (1, 2))", IMAGE),
    layer("Fold((4, 5), 2, 1, (1, 0), (2, 1))", (2, 8, 12)),
    layer("Fold((3, 10), (2, 9))", (18, 4)),
    *in_each_dimension("MaxPool#d(3, 2, 1, return_indices=True, ceil_mode=True)"),
    *in_each_dimension(
        "MaxUnpool#d(2)", call="m(*F.max_pool#d(x, 2, return_indices=True), x.shape)"
    ),
    layer("MaxUnpool2d(2)", (2, 4, 6), call="m(*F.max_pool2d(x, 2, return_indices=True))"),
    layer("AvgPool3d(2, 1, 1, divisor_override=3)", VOLUME),
    *in_each_dimension(
        "LPPool#d(2, 2, ceil_mode=True)", "AdaptiveAvgPool#d(2)", "AdaptiveMaxPool#d(2, True)"
    ),
    layer("AdaptiveMaxPool2d((None, 3))", IMAGE),
    *in_each_dimension(
        "ConstantPad#d(1, 0.5)",
        "ZeroPad#d(1)",
        "ReflectionPad#d(2)",
        "ReplicationPad#d(2)",
        "CircularPad#d(1)",
    ),
    layer("ZeroPad2d((1, -1, 0, 2))", IMAGE),
]

RESAMPLING = [
    layer("Upsample(scale_factor=2)", LINE),
    layer("Upsample((5, 3), mode='nearest-exact')", IMAGE),
    layer("Upsample(4, mode='area')", LINE),
    layer("Upsample(None, 1.7, 'linear', True)", LINE),
    layer("Upsample(None, (0.6, 1.5), 'bilinear', recompute_scale_factor=True)", IMAGE),
    layer("Upsample(6, mode='bicubic')", IMAGE),
    layer("Upsample(None, 1.5, 'trilinear')", VOLUME),
    layer("UpsamplingNearest2d(7)", IMAGE),
    layer("UpsamplingBilinear2d(scale_factor=2)", IMAGE),
    function("F.interpolate(x, (3, 2), mode='bicubic', antialias=True)", IMAGE),
    layer("PixelShuffle(2)", IMAGE),
    layer("PixelUnshuffle(2)", (2, 4, 6)),
    layer("ChannelShuffle(2)", IMAGE),
    function("F.grid_sample(x, y, align_corners=False)", IMAGE, (2, 3, 2, 2)),
    function("F.grid_sample(x, y, 'bicubic', 'reflection', True)", IMAGE, (2, 3, 2, 2)),
    function(
        "F.grid_sample(x, F.affine_grid(y, (2, 2, 2, 3, 2), True), 'bilinear', 'border', True)",
        VOLUME,
        (2, 3, 4),
    ),
]

ACTIVATIONS = (
    "ReLU6 Hardsigmoid Hardswish Hardtanh Hardshrink Softshrink Tanhshrink Softsign Softmax2d RReLU"
)
INDICES = "t([3, 1, 1, 0, 4, 3])"
OTHERS = [
    *[layer(f"{name}()", IMAGE, call="m(4 * x)") for name in ACTIVATIONS.split()],
    *[layer(made, IMAGE) for made in ("CELU(0.5)", "Threshold(0.2, -3)", "GLU(1)", "Softmin(2)")],
    function("F.gumbel_softmax(x, 0.5)", (3, 4)),
    *in_each_dimension(
        "Dropout#d(0.3)", "InstanceNorm#d($, affine=True, track_running_stats=True)"
    ),
    layer("AlphaDropout(0.3)", LINE),
    layer("FeatureAlphaDropout(0.3)", LINE),
    layer("InstanceNorm2d(2)", (2, 3, 4)),
    layer("BatchNorm3d(2, bias=False)", VOLUME),
    layer("LocalResponseNorm(2, 0.5)", IMAGE),
    layer("Bilinear(4, 3, 2)", STEPS, (3, 2, 3)),
    layer("CosineSimilarity(-1)", (3, 4), (4,)),
    layer("PairwiseDistance(3, keepdim=True)", (3, 4), (3, 4)),
    function("F.pdist(x)", (4, 3)),
    layer("DataParallel(Linear(4, 2))", STEPS),
    layer("EmbeddingBag(5, 3, padding_idx=1)", (3,), call=f"x * m({INDICES}.reshape(3, 2))"),
    layer("EmbeddingBag(5, 3, mode='max')", (3,), call=f"x * m({INDICES}, t([0, 3, 3, 4]))"),
    layer(
        "EmbeddingBag(5, 3, mode='sum', include_last_offset=True)",
        (6,),
        call=f"m({INDICES}, t([0, 2, 6]), x)",
    ),
]

LAZY = [
    layer("LazyLinear(3)", STEPS),
    *in_each_dimension(
        "LazyConv#d(2, 2, groups=2)",
        "LazyConvTranspose#d(2, 2)",
        "LazyBatchNorm#d()",
        "LazyInstanceNorm#d()",
    ),
]

NORMALISED = [
    layer("utils.weight_norm(Conv1d(4, 2, 3))", LINE),
    layer("utils.weight_norm(GRU(4, 2), 'weight_hh_l0', None)", STEPS),
    layer("utils.prune.l1_unstructured(Conv1d(4, 2, 3), 'weight', 0.3)", LINE),
    layer("utils.spectral_norm(ConvTranspose1d(4, 2, 3), n_power_iterations=2)", LINE),
    layer("utils.prune.ln_structured(Linear(4, 3), 'weight', 1, 2, 0)", STEPS),
    layer("utils.parametrizations.weight_norm(Linear(4, 3), dim=1)", STEPS),
    layer("utils.parametrizations.spectral_norm(Linear(4, 3))", STEPS),
    layer("utils.parametrizations.orthogonal(Linear(4, 4))", STEPS),
    layer("utils.parametrizations.orthogonal(Linear(4, 3), orthogonal_map='cayley')", STEPS),
    layer("utils.parametrizations.orthogonal(Linear(4, 5))", STEPS),
    layer("utils.parametrize.register_parametrization(Linear(4, 2), 'bias', PReLU())", STEPS),
]

ROWS, SIGNS = (3, 4), "t([1.0, -1.0, -1.0]).double()"
LOSSES = [
    layer("PoissonNLLLoss(full=True)", ROWS, ROWS, call="m(x, y.exp())"),
    layer("PoissonNLLLoss(False, reduction='none')", ROWS, ROWS, call="m(x.exp(), y.exp())"),
    layer("GaussianNLLLoss(full=True)", ROWS, ROWS, (3,), call="m(x, y, z.exp())"),
    layer("SoftMarginLoss()", (3,), call=f"m(x, {SIGNS})"),
    layer("HingeEmbeddingLoss(2.0, reduction='sum')", (3,), call=f"m(x, {SIGNS})"),
    layer("MarginRankingLoss(0.5, reduce=False)", (3,), (3,), call=f"m(x, y, {SIGNS})"),
    layer("CosineEmbeddingLoss(-0.5)", ROWS, ROWS, call=f"m(x, y, {SIGNS})"),
    layer("TripletMarginLoss(2.0, 3, swap=True)", ROWS, ROWS, ROWS),
    layer("TripletMarginWithDistanceLoss(distance_function=CosineSimilarity())", ROWS, ROWS, ROWS),
    layer("MultiLabelSoftMarginLoss(lib.arange(4.0))", ROWS, ROWS, call="m(x, y.sigmoid())"),
    layer("MultiMarginLoss(2, 1.5, lib.arange(4.0))", ROWS, call="m(x, t([3, 1, 2]))"),
    layer(
        "MultiLabelMarginLoss()", ROWS, call="m(x, t([[3, 0, -1, 1], [-1, 0, 0, 0], [1, 2, 1, 0]]))"
    ),
    layer(
        "CTCLoss(zero_infinity=True)",
        (4, 3, 3),
        call="m(x.log_softmax(2), t([[1, 1, 2], [2, 1, 0], [1, 1, 1]]), [4, 3, 4], [3, 2, 3])",
    ),
    layer(
        "CTCLoss(2, 'none')",
        (4, 3, 3),
        call="m(x.log_softmax(2), t([1, 0, 0]), (4, 2, 3), (2, 0, 1))",
    ),
    function("F.mse_loss(x, y, weight=z.exp()) + F.l1_loss(x, y, False)", ROWS, ROWS, ROWS),
    function("F.huber_loss(x, y, weight=z.exp())", ROWS, ROWS, ROWS),
]

CASES = [*RECURRENT, *ATTENTION, *CONVOLUTION, *RESAMPLING, *OTHERS, *LAZY, *NORMALISED, *LOSSES]


def ready(case, lib, seed=0):
    """The module after one call, with all its parameters moved; the function; and its inputs."""
    lib.manual_seed(seed)
    rng = np.random.default_rng(seed)
    module, run, arrays = case.build(lib), case.function(lib), case.inputs(rng)
    run(module, *map(lib.tensor, arrays))
    with lib.no_grad():
        for parameter in module.parameters():
            step = rng.normal(size=tuple(parameter.shape)) * 0.3
            if "orthogonal" in case.module and step.ndim == 2:  # the diagonal holds signs
                np.fill_diagonal(step, 0)
            parameter += lib.tensor(step)
    return module, run, arrays
