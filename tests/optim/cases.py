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
    ("Adadelta", {"rho": 0.8, "weight_decay": 0.1}),
    ("Adamax", {"lr": 0.01, "betas": (0.8, 0.7), "weight_decay": 0.1}),
    ("NAdam", {"lr": 0.01, "momentum_decay": 0.5, "weight_decay": 0.1, "foreach": True}),
    (
        "RAdam",
        {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True},
    ),
    ("Rprop", {"step_sizes": (1e-3, 0.03)}),
    ("ASGD", {"lr": 0.1, "lambd": 0.05, "t0": 3, "weight_decay": 0.1}),
    ("Adafactor", {"lr": 0.3, "weight_decay": 0.1}),
    ("Adafactor", {"eps": (1e-4, 0.5), "d": 1.1, "beta2_decay": -0.5, "maximize": True}),
]

#: These take only matrices.
FOR_MATRICES = [
    ("Muon", {"lr": 0.02}),
    ("Muon", {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}),
]


def trained(model, name):
    """The parameters that the optimiser of this name can take."""
    return [p for p in model.parameters() if p.ndim == 2 or name != "Muon"]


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
    "constant": lambda s, opt: s.ConstantLR(opt, 0.25, 4),
    "multiplicative": lambda s, opt: s.MultiplicativeLR(opt, lambda epoch: epoch / (epoch + 1)),
    "polynomial": lambda s, opt: s.PolynomialLR(opt, 10, 2),
    "chained": lambda s, opt: s.ChainedScheduler(
        [s.ConstantLR(opt, 0.5, 2), s.StepLR(opt, 3, 0.5)]
    ),
    "restarts": lambda s, opt: s.CosineAnnealingWarmRestarts(opt, 2, 2, 0.01),
    "cyclic": lambda s, opt: s.CyclicLR(opt, 0.1, 0.5, 1, 2, "triangular2", cycle_momentum=False),
    "one cycle": lambda s, opt: s.OneCycleLR(
        opt, 0.5, 20, pct_start=0.25, anneal_strategy="linear", cycle_momentum=False, div_factor=5
    ),
}

#: These also move the momentum, or Adam's first beta.
CYCLES = {
    "one cycle": lambda s, opt: s.OneCycleLR(opt, 0.05, epochs=3, steps_per_epoch=10),
    "three phases": lambda s, opt: s.OneCycleLR(opt, 0.05, 30, three_phase=True),
    "cyclic": lambda s, opt: s.CyclicLR(opt, 0.01, 0.05, 4, mode="exp_range", gamma=0.9),
    "scaled": lambda s, opt: s.CyclicLR(opt, 0.01, 0.05, 3, 5, scale_fn=lambda cycle: 1 / cycle),
}
