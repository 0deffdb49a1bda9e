"""The optimisers and schedulers, by class name and keywords."""

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    ("SGD", {"lr": 0.001, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {"lr": 0.01}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.7), "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.2}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.01}),
    ("Adagrad", {"lr": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
]

SCHEDULERS = {
    "step": lambda s, opt: s.StepLR(opt, 3, 0.5),
    "multistep": lambda s, opt: s.MultiStepLR(opt, [2, 5, 5], 0.5),
    "exponential": lambda s, opt: s.ExponentialLR(opt, 0.9),
    "cosine": lambda s, opt: s.CosineAnnealingLR(opt, 4, 0.01),
    "linear": lambda s, opt: s.LinearLR(opt, 0.25, 0.75, 4),
    "lambda": lambda s, opt: s.LambdaLR(opt, lambda epoch: 1 / (2 + epoch)),
    "sequential": lambda s, opt: s.SequentialLR(
        opt, [s.LinearLR(opt, 0.5, 1, 2), s.CosineAnnealingLR(opt, 6)], [3]
    ),
}
