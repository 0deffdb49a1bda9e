"""The parts of Module that other libraries build on."""

import copy
import importlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim
from tinygrad_mlp.nn.modules.batchnorm import _BatchNorm
from tinygrad_mlp.nn.modules.loss import _WeightedLoss
from tinygrad_mlp.nn.modules.utils import _pair

X = tg.tensor([[1.0, -2.0], [0.5, 3.0], [2.0, 0.0]])


def values(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


class Net(nn.Module):
    def __init__(self):
        self.first, self.norm = nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2)
        self.rest = [nn.Sequential(nn.ReLU(), nn.Linear(2, 1))]

    def forward(self, x):
        for module in self._modules.values():
            x = module(x)
        return x


def test_the_three_dicts_show_the_members():
    net = Net()
    assert list(net._modules) == ["first", "norm", "rest.0"] and not net._parameters
    assert list(net.norm._buffers) == ["running_mean", "running_var", "num_batches_tracked"]
    assert net.first._parameters == {"weight": net.first.weight}
    assert net.first._parameters["bias"] is None and "weight" not in net.norm._buffers
    assert list(reversed(net.rest[0]._modules)) == ["1", "0"]
    compiled = tg.compile(net.eval(), strict="pure")
    for _ in range(2):
        assert_allclose(compiled(X).tolist(), net(X).tolist(), rtol=1e-5)
        net._modules["norm"] = nn.Tanh()


def test_writing_to_the_dicts_changes_the_module():
    net, tanh = Net(), nn.Tanh()
    net.rest[0]._modules["0"] = net._modules["last"] = tanh
    del net._modules["first"], net.norm._buffers["running_mean"]
    net.norm._buffers["extra"] = net.norm._parameters.pop("bias").detach()
    assert net.rest[0][0] is net.last is tanh and not hasattr(net, "first")
    assert list(net.norm.state_dict()) == ["weight", "running_var", "num_batches_tracked", "extra"]
    net._modules["rest.0"] = tanh
    assert net.rest == [tanh]
    with pytest.raises(KeyError):
        del net._modules["training"]


def test_a_shallow_clone_with_computed_parameters_sends_gradients_to_the_original():
    def clone(module):
        twin = copy.copy(module)
        twin._parameters = {name: 2 * p for name, p in module._parameters.items()}
        twin._modules = {name: clone(child) for name, child in module._modules.items()}
        return twin

    model = nn.Sequential(nn.Linear(2, 1))
    twin = clone(model)
    assert list(twin.state_dict()) == ["0.weight", "0.bias"] and twin[0] is not model[0]
    twin(X).sum().backward()
    assert model[0].bias.grad.tolist() == [6] and isinstance(model[0].bias, nn.Parameter)


def test_set_submodule_buffers_and_deleting():
    net = Net()
    net.set_submodule("rest.0.1", nn.Identity())
    net.set_submodule("norm.extra", nn.Identity())
    net.kept, net.scratch = nn.Buffer(tg.ones(1)), nn.Buffer([1.0], persistent=False)
    del net.first, net.norm
    assert list(net.state_dict()) == ["kept"] and len(list(net.buffers())) == 2
    del net.kept
    net.kept = tg.ones(1)
    assert not net.state_dict()
    for target in "scratch", "missing.part":
        with pytest.raises(AttributeError, match="no submodule"):
            net.set_submodule(target, nn.ReLU())


def test_conversions_pass_through_apply():
    class Grid(nn.Module):
        ticks = tg.zeros(1)

        def _apply(self, fn):
            self.ticks = fn(self.ticks)
            return super()._apply(fn)

    net = nn.Sequential(Grid(), nn.BatchNorm1d(2)).half()
    assert net[0].ticks.dtype == net[1].weight.dtype == tg.float16
    assert net[1].running_var.dtype == tg.float32
    assert net.type(tg.DoubleTensor).to("cpu", non_blocking=True)[0].ticks.dtype == tg.float64
    for move in net.cuda, lambda: net.to(0), lambda: net.to(tg.device("cuda")):
        with pytest.raises(ValueError, match="CPU"):
            move()


def test_compiling_in_place():
    net = nn.MLP([2, 3, 1])
    expected = net(X).tolist()
    net.compile(strict="pure")
    for each in net, net, copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert_allclose(each(X).tolist(), expected, rtol=1e-5)
    assert net.forward.report().way == "pure"


def test_forward_hooks_with_options():
    class Scale(nn.Module):
        def forward(self, x, by):
            return x / by

    layer, seen = Scale(), []
    layer._hooks = ["the user's own"]
    layer.register_forward_pre_hook(lambda m, a, k: (a, {"by": k["by"] - 1}), with_kwargs=True)
    layer.register_forward_hook(lambda m, a, k, y: y + k["by"], with_kwargs=True)
    layer.register_forward_hook(lambda m, a, y: seen.append(y), prepend=True, always_call=True)
    assert layer(6, by=3) == 5
    with pytest.raises(ZeroDivisionError):
        layer(6, by=1)
    assert seen == [3, None]
    layer._forward_hooks.clear()
    assert layer(6, by=3) == 3 and not nn.ReLU()._forward_hooks


@pytest.mark.parametrize("prepare", [lambda f: f, tg.compile(strict="pure"), tg.vmap])
def test_backward_hooks_change_gradients(prepare):
    layer = nn.ReLU(inplace=True)
    layer.register_full_backward_pre_hook(lambda m, out: (out[0] * 2,))
    layer.register_backward_hook(lambda m, into, out: (into[0] + out[0].clamp(max=0),))
    slopes = prepare(tg.grad(lambda x: (layer(x) * tg.tensor([1.0, -1.0])).sum()))
    for _ in range(2):
        assert slopes(X).tolist() == [[2, -2], [2, -4], [2, -2]]


def test_a_backward_hook_must_return_what_it_was_given():
    for wrong, message in ((X, X), "returned 2"), ((X.T,), "shape"):
        layer = nn.Tanh()
        layer.register_full_backward_hook(lambda *_, wrong=wrong: wrong)
        with pytest.raises((RuntimeError, tg.ShapeError), match=message):
            layer(X.clone().requires_grad_()).sum().backward()


class Versioned(nn.Linear):
    note = "none"

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "w" in state:
            state[prefix + "weight"] = state.pop(prefix + "w")
        super()._load_from_state_dict(state, prefix, *rest)
        self.total = self.weight.sum().item()


def test_a_module_may_save_and_load_in_its_own_way():
    model = nn.Sequential(Versioned(2, 1, bias=False))
    state = {"0.w": [[1, 2]], "0._extra_state": {"note": "old"}}
    model.load_state_dict(state)
    assert model[0].total == 3 and "0.w" in state
    with pytest.raises(RuntimeError, match=r"Unexpected key.*'0.x', '1.x'|'1.x', '0.x'"):
        model.load_state_dict(
            {"0.w": [[5, 5]], "0._extra_state": {"note": "new"}, "0.x": 1, "1.x": 1}
        )
    assert model[0].total == 3 and model[0].weight.tolist() == [[1, 2]]
    assert model.state_dict()["0._extra_state"] == {"note": "old"}


def test_state_dict_hooks():
    model, seen = nn.Sequential(nn.Linear(1, 1)), []
    model[0].register_state_dict_pre_hook(lambda m, prefix, keep_vars: seen.append(prefix))
    model[0].register_state_dict_post_hook(lambda m, state, prefix, _: state.pop(prefix + "bias"))
    model[0].register_load_state_dict_post_hook(lambda m, keys: keys.missing_keys.clear())
    state = model.state_dict(destination={"first": 0})
    assert list(state) == ["first", "0.weight"] and seen == ["0."]
    assert model.load_state_dict({"0.weight": [[4]]}) == ([], [])


def test_loading_by_assignment():
    net, state = Net(), Net().double().state_dict()
    before = values(net)
    with pytest.raises(RuntimeError, match="Unexpected"):
        net.load_state_dict({**state, "extra": 0}, assign=True)
    assert values(net) == before and net.first.weight.dtype == tg.float32
    net.load_state_dict(state, assign=True)
    state["rest.0.1.bias"].fill_(7)
    assert net.rest[0][1].bias.tolist() == [7] and net.norm.running_var.dtype == tg.float64
    assert all(p.requires_grad for p in net.parameters())


def test_pytorchs_paths_and_base_classes():
    class Scaled(_WeightedLoss):
        def forward(self, x):
            return x * self.weight

    loss = Scaled([2.0], None, False)
    assert loss.reduction == "none" and loss(1).tolist() == [2] and _pair(3) == (3, 3)
    assert isinstance(nn.BatchNorm2d(1), _BatchNorm) and isinstance(nn.NLLLoss(), _WeightedLoss)
    assert _BatchNorm(2)(tg.randn(2, 2, 1, 1, 1, 2)).shape == (2, 2, 1, 1, 1, 2)
    for path, name in [
        ("modules.module", "Module"),
        ("modules.activation", "MultiheadAttention"),
        ("parameter", "Parameter"),
        ("parallel", "DataParallel"),
    ]:
        assert getattr(importlib.import_module(f"tinygrad_mlp.nn.{path}"), name) is getattr(
            nn, name
        )
    with pytest.raises(TypeError, match="by keyword"):
        nn.MSELoss("sum")


def lazy_net():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(1))


@pytest.mark.parametrize("prepare", [lambda f: f, tg.compile])
def test_lazy_layers_train_with_an_optimiser_that_was_made_first(prepare):
    net = lazy_net()
    optimizer = optim.Adam(net.parameters(), 0.05)

    @prepare
    def step():
        optimizer.zero_grad()
        loss = (net(X) - X[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    losses = [step().item() for _ in range(60)]
    assert losses[-1] < losses[0] / 20
    assert type(net[0]) is nn.Linear and net[3].in_features == 4


def test_lazy_layers_in_fit_and_summary():
    net, x = lazy_net(), np.random.default_rng(0).normal(size=(64, 2))
    assert "Linear" in str(tg.summary(net, X))
    tg.fit(
        net,
        x,
        x[:, 0],
        loss=nn.MSELoss(),
        optimizer=optim.Adam(net.parameters(), 0.05),
        epochs=40,
        progress=False,
    )
    assert nn.MSELoss()(net.eval()(x), x[:, 0]).item() < 0.1


def test_lazy_layers_take_their_sizes_from_a_state_dict():
    source, target = (
        nn.Sequential(nn.LazyConv1d(2, 1, groups=2), nn.LazyBatchNorm1d()) for _ in "ab"
    )
    source(tg.randn(3, 6, 2))
    with pytest.raises(RuntimeError, match="Unexpected"):
        target.load_state_dict({**source.state_dict(), "extra": 0})
    assert target[0].has_uninitialized_params() and target[0].weight.shape == (2, 0, 1)
    target.load_state_dict(source.state_dict())
    assert values(target) == values(source) and target[0].in_channels == 6


def test_layers_that_are_made_within_a_compiled_function():
    def loss(x):
        wide = nn.Upsample(scale_factor=2)(nn.ZeroPad1d(1)(nn.LeakyReLU(0.5)(x[None])))[0]
        return nn.CrossEntropyLoss(tg.ones(8))(wide, tg.arange(3)) + nn.MSELoss()(x, -x)

    compiled = tg.compile(loss, strict="pure")
    for x in X, 2 * X:
        assert compiled(x).item() == pytest.approx(loss(x).item())


class InNew(nn.Parameter):
    def __new__(cls, data, *, scale):
        return super().__new__(cls, data * scale, requires_grad=False)


class InNewWithInit(InNew):
    def __init__(self, data, *, scale):
        super().__init__()


class OnlyNotes(nn.Parameter):
    def __init__(self, data):
        self.note = "kept"


class InInit(nn.Parameter):
    def __init__(self, data, scale):
        super().__init__(data * scale)


@pytest.mark.parametrize(
    ("make", "trains"),
    [
        (lambda x: InNew(x, scale=2), False),
        (lambda x: InNewWithInit(x, scale=2), False),
        (lambda x: OnlyNotes(2 * x), True),
        (lambda x: InInit(x, 2), True),
    ],
)
def test_subclasses_of_parameter(make, trains):
    source = tg.ones(2)
    parameter = make(source)
    source += 5
    for each in parameter, copy.deepcopy(parameter):
        assert each.tolist() == [2, 2] and each.requires_grad == trains


def test_a_child_may_be_called_parameters():
    model = nn.Module()
    model.parameters = [nn.Parameter([1.0])]
    model.parameters = nn.ParameterList(model.parameters)
    assert len(list(model.parameters())) == 1 and list(model.state_dict()) == ["parameters.0"]


def test_an_empty_container_calls_no_method_of_its_subclass():
    class Metrics(nn.ModuleDict):
        def update(self, predictions, targets):
            raise AssertionError

    assert not Metrics()


def test_a_subclass_may_use_common_private_names():
    class Metric(nn.Module):
        _persistent, _register, _gather = {"seen": False}, None, None

    metric = Metric()
    metric.seen = []
    metric.register_buffer("total", tg.ones(1))
    assert metric.seen == [] and list(dict(metric.named_buffers())) == ["total"]


def test_pytorchs_private_hook_before_loading():
    layer, state = nn.Linear(1, 1, bias=False), {"old": tg.ones(1, 1)}
    layer._register_load_state_dict_pre_hook(
        lambda state, *_: state.update(weight=state.pop("old"))
    )
    layer.load_state_dict(state)
    assert layer.weight.item() == 1


def test_a_member_may_have_the_name_of_a_read_only_property():
    class Positive(nn.Module):
        def __init__(self):
            self.scale = nn.Parameter(tg.zeros(1))

        @property
        def scale(self):
            return self._parameters["scale"].exp()

    module = Positive()
    assert module.scale.item() == 1 and module.state_dict()["scale"].item() == 0
    with pytest.raises(TypeError, match="is a parameter"):
        module.scale = 2.0
