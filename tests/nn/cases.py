"""Every layer and loss, built from a namespace, so that PyTorch can build the same ones."""

import numpy as np

ROWS, SEQUENCE, IMAGE = (4,), (4, 11), (4, 5, 6)

# class name, arguments, keywords, the shape of one sample
LAYERS = [
    ("Linear", (4, 3), {}, ROWS),
    ("Linear", (4, 3), {"bias": False}, (2, 4)),
    ("Linear", (4, 1), {}, (2, 3, 4)),
    ("Identity", (), {}, ROWS),
    ("Flatten", (), {}, (2, 3)),
    ("Unflatten", (1, (2, 2)), {}, ROWS),
    *[
        (name, (), {}, ROWS)
        for name in ("ReLU", "Sigmoid", "Tanh", "SELU", "SiLU", "Mish", "LogSigmoid", "GELU")
    ],
    ("GELU", ("tanh",), {}, ROWS),
    ("LeakyReLU", (0.2,), {}, ROWS),
    ("ELU", (0.7,), {}, ROWS),
    ("Softplus", (2.0, 1.5), {}, ROWS),
    ("Softmax", (1,), {}, (4, 2)),
    ("LogSoftmax", (-1,), {}, ROWS),
    ("PReLU", (), {}, ROWS),
    ("PReLU", (4,), {}, (4, 2)),
    ("Dropout", (0.4,), {}, ROWS),
    ("Embedding", (5, 3), {}, (2,)),
    ("Embedding", (5, 3), {"padding_idx": -1}, ()),
    ("BatchNorm1d", (4,), {}, ROWS),
    ("BatchNorm1d", (4,), {"momentum": None, "affine": False}, (4, 3)),
    ("BatchNorm1d", (4,), {"track_running_stats": False}, ROWS),
    ("BatchNorm2d", (2,), {}, (2, 2, 3)),
    ("LayerNorm", (4,), {}, ROWS),
    ("LayerNorm", ((2, 3),), {"bias": False}, (2, 3)),
    ("LayerNorm", (4,), {"elementwise_affine": False}, ROWS),
    ("GroupNorm", (2, 4), {}, (4, 3)),
    ("AdaptiveAvgPool2d", ((3, 4),), {}, IMAGE),
    ("RMSNorm", (4,), {}, (2, 4)),
    ("Conv1d", (4, 2, 3), {"stride": 2, "padding": 1}, SEQUENCE),
    ("Conv1d", (4, 2, 9), {"padding": "valid", "bias": False}, SEQUENCE),
    ("Conv1d", (4, 2, 2), {"padding": "same", "dilation": 3, "padding_mode": "reflect"}, SEQUENCE),
    ("Conv2d", (4, 3, (2, 3)), {"padding": (1, 0)}, IMAGE),
    ("Conv2d", (4, 6, 2), {"groups": 2, "stride": (2, 1), "dilation": (1, 2)}, IMAGE),
    ("Conv2d", (4, 1, 3), {"padding": 1, "padding_mode": "circular"}, IMAGE),
    ("MaxPool1d", (9, 2), {}, SEQUENCE),
    ("MaxPool2d", (2,), {}, IMAGE),
    ("MaxPool2d", ((3, 1), 2, (1, 0)), {"ceil_mode": True}, IMAGE),
    ("MaxPool2d", (2, 1), {"dilation": 2}, IMAGE),
    ("AvgPool1d", (3, 2, 1), {"count_include_pad": False}, SEQUENCE),
    ("AvgPool2d", (2,), {}, IMAGE),
    ("AvgPool2d", (3, 2, 1), {"ceil_mode": True}, IMAGE),
]

CLASSES = 3
WEIGHTS = np.array([0.5, 2.0, 1.25])

# class name, keywords, the kind of input, the kind of target
LOSSES = [
    ("MSELoss", {}, "real", "real"),
    ("L1Loss", {}, "real", "real"),
    ("HuberLoss", {"delta": 0.8}, "real", "real"),
    ("SmoothL1Loss", {"beta": 0.8}, "real", "real"),
    ("SmoothL1Loss", {"beta": 0.0}, "real", "real"),
    ("BCELoss", {}, "probability", "probability"),
    ("BCELoss", {"weight": WEIGHTS[:1]}, "probability", "bit"),
    ("BCEWithLogitsLoss", {}, "real", "bit"),
    (
        "BCEWithLogitsLoss",
        {"weight": WEIGHTS[:1], "pos_weight": WEIGHTS[1:2]},
        "real",
        "probability",
    ),
    ("KLDivLoss", {}, "real", "probability"),
    ("KLDivLoss", {"log_target": True}, "real", "real"),
    ("NLLLoss", {}, "real", "label"),
    ("NLLLoss", {"weight": WEIGHTS, "ignore_index": 1}, "real", "label"),
    ("CrossEntropyLoss", {}, "real", "label"),
    ("CrossEntropyLoss", {"ignore_index": 1}, "real", "label"),
    ("CrossEntropyLoss", {"weight": WEIGHTS}, "real", "label"),
    (
        "CrossEntropyLoss",
        {"weight": WEIGHTS, "ignore_index": 1, "label_smoothing": 0.2},
        "real",
        "label",
    ),
    ("CrossEntropyLoss", {}, "real", "probability"),
    ("CrossEntropyLoss", {"weight": WEIGHTS, "label_smoothing": 0.2}, "real", "probability"),
]


def case_name(case):
    return case[0]


def layer_input(case, rng, batch):
    name, *_, sample = case
    shape = (batch, *sample)
    return rng.integers(5, size=shape) if name == "Embedding" else rng.normal(size=shape)


def loss_data(case, rng, batch, extra=()):
    shape = (batch, CLASSES, *extra)
    labels = rng.integers(CLASSES, size=(batch, *extra))
    labels.flat[0] = 0  # so that not all are ignored
    draw = {
        "real": lambda: rng.normal(size=shape),
        "probability": lambda: rng.uniform(0.05, 0.95, shape),
        "bit": lambda: rng.integers(2, size=shape).astype(float),
        "label": lambda: labels,
    }
    return draw[case[2]](), draw[case[3]]()
