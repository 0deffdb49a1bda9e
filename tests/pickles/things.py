"""Everything that users store, each with a use whose result must not change on the way.

Run as a script with release 0.1.0 first on the path, this wrote ``0.1.0.pickle.gz``:

    PYTHONPATH=<checkout of 0b2e9b3>:. python -P tests/pickles/things.py <file>
"""

import functools
import gzip
import importlib
import pickle
import sys

import numpy as np

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.nn.cases import LAYERS, LOSSES, layer_input, loss_data
from tinygrad_mlp import nn, optim
from tinygrad_mlp.optim import lr_scheduler as schedules
from tinygrad_mlp.sklearn import MLPClassifier, MLPRegressor
from tinygrad_mlp.utils import data

X = np.sin(np.arange(48.0) ** 2).reshape(12, 4)
Y = X[:, :2] * X[:, 2:]
LABELS = np.arange(12) % 3

#: For each name, a function that makes the thing and one that uses it.
THINGS = {}


def thing(name, use):
    return lambda make: THINGS.setdefault(name, (make, use))


def rng():
    return np.random.RandomState(0)  # its stream is the same in every NumPy


class Draws:
    """What ``tests.nn.cases`` needs of a NumPy generator."""

    def __init__(self):
        random = rng()
        self.normal, self.uniform, self.integers = random.normal, random.uniform, random.randint


def described(x):
    grad = x.grad.tolist() if x.grad is not None else None
    kind = type(x).__name__, str(x.dtype), x.shape
    attributes = None if type(x) is tg.Tensor else vars(x)  # in 0.1.0, a plain one had none
    return kind, x.tolist(), x.requires_grad, x.name, grad, attributes


@thing("tensors", lambda xs: [described(x) for x in xs])
def _():
    leaf = tg.tensor([1.0, 2.0], requires_grad=True, name="w")
    parameter = nn.Parameter(X[:2], name="p")
    parameter.note = "kept"
    ((leaf**2).sum() + (parameter**3).sum()).backward()
    frozen = nn.Parameter(tg.ones(2), requires_grad=False)
    others = [tg.arange(6).reshape(2, 3).T, tg.tensor(True), tg.zeros(0, 2), tg.ones(2).half()]
    return [leaf, parameter, frozen, leaf * 2, *others]


@thing("results", lambda r: [r[0].indices.tolist(), r[1].sign.item(), r[2].type, r[3](), *r[4]])
def _():
    x, layer = tg.tensor(X), nn.Linear(1, 1)
    keys = layer.load_state_dict({}, strict=False)
    return x.max(1), x[:4].slogdet(), x.device, x.size, keys


def outputs(module, *inputs):
    """In training and out of it, with the gradients and the state afterwards."""
    inputs = [tg.tensor(x) for x in inputs or [X]]
    results = [module.train()(*inputs), module.eval()(*inputs)]
    if results[0].requires_grad:
        (results[0] ** 2).sum().backward()
    state = {name: x.tolist() for name, x in module.state_dict().items()}
    grads = [p.grad.tolist() for p in module.parameters()]
    return type(module).__name__, [x.tolist() for x in results], state, grads


def _layer(name, args, kwargs, _):
    return getattr(nn, name)(*args, **kwargs).double()


def _loss(name, kwargs, *_):
    return getattr(nn, name)(**kwargs)


for i, case in enumerate(LAYERS):
    use = functools.partial(lambda x, m: outputs(m, x), layer_input(case, Draws(), 2))
    thing(f"{case[0]} {i}", use)(functools.partial(_layer, *case))
for i, case in enumerate(LOSSES):
    use = functools.partial(lambda xs, m: outputs(m, *xs), loss_data(case, Draws(), 4))
    thing(f"{case[0]} {i}", use)(functools.partial(_loss, *case))


def mlp(**settings):
    return nn.MLP([4, 3, 2], **{"activation": "tanh", "dtype": tg.float64, **settings})


thing("MLP", outputs)(lambda: mlp(activation="gelu", norm="batch", dropout=0.25))
thing("MLP with a function", outputs)(lambda: mlp(activation=F.gelu))
thing("Lambda", outputs)(lambda: nn.Sequential(nn.Lambda(F.gelu), nn.Lambda(tg.square), mlp()))
thing("compiled", lambda m: [*outputs(m), hasattr(m, "report")])(lambda: tg.compile(mlp()))


@thing("containers", lambda m: {name: x.tolist() for name, x in m.named_parameters()})
def _():
    weights = nn.ParameterDict({"a": nn.Parameter(X[0])}), nn.ParameterList([nn.Parameter(X[1])])
    return nn.ModuleDict({"layers": nn.ModuleList([mlp()]), "weights": nn.ModuleList(weights)})


def _unhook(module):
    hooked = outputs(module)
    module.handle.remove()
    return hooked, outputs(module)


@thing("hook", _unhook)
def _():
    module = mlp()
    module.handle = module.register_forward_hook(doubled)
    return module


def doubled(module, args, output):
    return 2 * output


def train(parts):
    model, optimizer, *schedule = parts

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(tg.tensor(X)), tg.tensor(Y))
        loss.backward()
        return loss

    for _ in range(3):
        loss = optimizer.step(closure)
        for each in schedule:
            each.step(*[loss.item()] * isinstance(each, schedules.ReduceLROnPlateau))
    return [p.tolist() for p in model.parameters()], optimizer.param_groups[0]["lr"]


def _in_training(make_optimizer, make_schedule=None):
    model = mlp()
    optimizer = make_optimizer(model.parameters())
    parts = [model, optimizer, *([make_schedule(optimizer)] if make_schedule else [])]
    train(parts)
    return parts


sgd = functools.partial(optim.SGD, lr=0.1, momentum=0.9)
OPTIMIZERS = {name: getattr(optim, name) for name in ("Adam", "AdamW", "RMSprop", "Adagrad")}
_LATER = "Adadelta", "Adamax", "NAdam", "RAdam", "Rprop", "ASGD", "Adafactor"
OPTIMIZERS |= {name: getattr(optim, name) for name in _LATER}
OPTIMIZERS["Muon"] = lambda params: optim.Muon([p for p in params if p.ndim == 2])
OPTIMIZERS |= {"SGD": sgd, "LBFGS": functools.partial(optim.LBFGS, lr=0.1, max_iter=2)}
SCHEDULES = {
    "StepLR": lambda o: schedules.StepLR(o, 2),
    "MultiStepLR": lambda o: schedules.MultiStepLR(o, [1, 5]),
    "ExponentialLR": lambda o: schedules.ExponentialLR(o, 0.9),
    "LinearLR": lambda o: schedules.LinearLR(o, total_iters=8),
    "CosineAnnealingLR": lambda o: schedules.CosineAnnealingLR(o, 9),
    "LambdaLR": lambda o: schedules.LambdaLR(o, functools.partial(pow, 0.8)),
    "SequentialLR": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.ExponentialLR(o, 0.5)], [4]
    ),
    "ConstantLR": schedules.ConstantLR,
    "MultiplicativeLR": lambda o: schedules.MultiplicativeLR(o, functools.partial(pow, 0.9)),
    "PolynomialLR": lambda o: schedules.PolynomialLR(o, 9),
    "ChainedScheduler": lambda o: schedules.ChainedScheduler([schedules.LinearLR(o)]),
    "CosineAnnealingWarmRestarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 4),
    "CyclicLR": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycleLR": lambda o: schedules.OneCycleLR(o, 0.1, 20),
    "ReduceLROnPlateau": lambda o: schedules.ReduceLROnPlateau(o, "max", patience=3),
}
for name, make in OPTIMIZERS.items():
    thing(name, train)(functools.partial(_in_training, make))
for name, make in SCHEDULES.items():
    thing(name, train)(functools.partial(_in_training, sgd, make))


@thing("Generator", lambda g: [g.initial_seed(), tg.rand(3, generator=g).tolist()])
def _():
    generator = tg.Generator().manual_seed(7)
    tg.rand(2, generator=generator)
    return generator


@thing("History", lambda h: [dict(h[0]), h[0].epochs, h[0].best_epoch, h[1].patience])
def _():
    stopping = tg.EarlyStopping(2)
    return tg.fit(
        mlp(), X, Y, loss=F.mse_loss, epochs=3, early_stopping=stopping, progress=False
    ), stopping


def _batches_and_fit(loader):
    batches = [[x.tolist() for x in batch] for batch in loader]
    history = tg.fit(mlp(), loader, loss=F.mse_loss, epochs=2, progress=False)
    return batches, history.epochs


@thing("datasets", lambda loaders: [_batches_and_fit(loader) for loader in loaders])
def _():
    whole, generator = data.TensorDataset(X, Y), tg.Generator().manual_seed(1)
    part, _ = data.random_split(whole, [8, 4])
    return data.DataLoader(whole, 5, True, generator=generator), data.DataLoader(part, 4)


def _predict_and_go_on(targets, model):
    predict = getattr(model, "predict_proba", model.predict)
    before = predict(X).tolist(), list(model.loss_curve_), [w.tolist() for w in model.coefs_]
    if model.solver != "lbfgs" and not model.early_stopping:
        model.partial_fit(X, targets)
    model.set_params(warm_start=True).fit(X, targets)
    return before, predict(X).tolist() != before[0]


def _fitted(kind, targets, settings):
    return kind((3,), max_iter=3, random_state=0, **settings).fit(X, targets)


for name, settings in {
    "adam": {},
    "sgd": {"solver": "sgd", "learning_rate": "adaptive"},
    "lbfgs": {"solver": "lbfgs"},
    "stopping": {"early_stopping": True, "validation_fraction": 0.3},
}.items():
    for kind, targets in (MLPClassifier, LABELS), (MLPRegressor, Y):
        use = functools.partial(_predict_and_go_on, targets)
        thing(f"{kind.__name__} {name}", use)(functools.partial(_fitted, kind, targets, settings))


def made(name):
    tg.manual_seed(0)
    return THINGS[name][0]()


def used(name, stored):
    tg.manual_seed(1)
    return THINGS[name][1](stored)


def public_objects():
    """Each class and function that a stored thing may hold, by its public path."""
    places = ["", ".linalg", ".autograd", ".nn", ".nn.functional", ".nn.init", ".nn.utils"]
    places += [".optim", ".optim.lr_scheduler", ".utils.data", ".training", ".sklearn"]
    for module in [importlib.import_module(f"tinygrad_mlp{place}") for place in places]:
        for name in getattr(module, "__all__", vars(module)):
            found = getattr(module, name)
            home = getattr(found, "__module__", "") if callable(found) else ""
            is_listed = hasattr(module, "__all__") or (home == module.__name__ and name[0] != "_")
            if is_listed and home.startswith("tinygrad_mlp"):
                yield f"{module.__name__}:{name}", found
    for name, found in vars(tg.Tensor).items():
        if name[0] != "_" and callable(found):
            yield f"tinygrad_mlp:Tensor.{name}", found


def write(path):
    """Store each thing with the result of using it, and each public object that pickles."""
    things, objects = {}, {}
    for name in THINGS:
        stored = pickle.dumps(made(name), 4)
        things[name] = stored, used(name, pickle.loads(stored))
    for name, found in public_objects():
        try:
            objects[name] = pickle.dumps(found, 4)
        except (pickle.PicklingError, AttributeError):
            print("Does not pickle:", name)
    with gzip.open(path, "wb") as file:
        pickle.dump({"things": things, "objects": objects}, file, 4)


if __name__ == "__main__":
    importlib.import_module("tests.pickles.things").write(sys.argv[1])
