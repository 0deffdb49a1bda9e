import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim
from tinygrad_mlp.nn.utils import parametrizations, parametrize

X = tg.tensor(np.random.default_rng(0).normal(size=(5, 3)))


def layer(outputs=3):
    return nn.Linear(3, outputs).double()


class Symmetric(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.triu() + x.triu(1).T

    def right_inverse(self, x):
        return x.triu()


@pytest.mark.parametrize(
    ("add", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
        (parametrizations.weight_norm, parametrize.remove_parametrizations),
        (parametrizations.spectral_norm, parametrize.remove_parametrizations),
        (parametrizations.orthogonal, parametrize.remove_parametrizations),
    ],
)
def test_removing_keeps_the_function(add, remove):
    module = add(layer())
    module(X)
    expected = module.eval()(X).tolist()
    assert remove(module, "weight") is module and type(module) is nn.Linear
    assert sorted(module.state_dict()) == ["bias", "weight"] and not module._forward_pre_hooks
    assert_allclose(module.train()(X).tolist(), expected)
    with pytest.raises(ValueError, match="has no"):
        remove(module, "weight")
    with pytest.raises(ValueError, match="has no parameter"):
        add(module, "wieght")


def test_weight_norm_keeps_the_weight_and_a_row_of_zeros():
    module = layer()
    module.weight.data[0] = 0
    before = module.weight.tolist()
    assert_allclose(nn.utils.weight_norm(module).weight.tolist(), before)
    module(X).sum().backward()
    assert module.weight_v.grad.isfinite().all()
    newer = parametrizations.weight_norm(layer())
    newer.load_state_dict(module.state_dict())
    assert_allclose(newer.weight.tolist(), before)
    with pytest.raises(AttributeError, match="computed"):
        module.weight = tg.ones(3, 3)
    with pytest.raises(AttributeError, match="no attribute 'wieght'"):
        _ = module.wieght


def test_spectral_norm_can_be_initialised_and_converges_in_a_compiled_step():
    module = nn.utils.spectral_norm(layer())
    nn.init.eye_(module.weight)[0, 0] = 4
    assert module.weight_orig[0, 0] == 4
    compiled = tg.compile(module, strict=True)
    for _ in range(12):
        compiled(X)
    assert_allclose(module.weight.tolist(), np.diag([1, 0.25, 0.25]), atol=1e-9)
    assert compiled.report().way == "pure"


@pytest.mark.parametrize("outputs", [2, 3, 4])
def test_an_orthogonal_weight_stays_so_and_can_be_assigned(outputs):
    module = parametrizations.orthogonal(layer(outputs))
    optimizer, first = optim.SGD(module.parameters(), 0.1), module.weight.detach()
    module(X).sin().sum().backward()
    optimizer.step()
    assert_allclose(np.linalg.svd(module.weight.tolist())[1], 1)
    assert not tg.allclose(module.weight, first)
    module.weight = first
    assert_allclose(module.weight.tolist(), first.tolist(), atol=1e-12)


def test_parametrizations_chain_cache_and_keep_the_original():
    module, symmetric = layer(), Symmetric()
    original = module.weight
    parametrize.register_parametrization(module, "weight", symmetric)
    module.weight = tg.ones(3, 3)
    assert module.parametrizations.weight.original is original
    assert original.tolist() == np.triu(np.ones((3, 3))).tolist()
    parametrize.register_parametrization(module, "weight", nn.Hardtanh(0, 0.5))
    symmetric.calls = 0
    with parametrize.cached():
        assert module.weight is module.weight and module.weight.unique().tolist() == [0.5]
    assert symmetric.calls == 1 and parametrize.type_before_parametrizations(module) is nn.Linear
    with pytest.raises(RuntimeError, match="Hardtanh lacks"):
        module.weight = tg.ones(3, 3)
    assert parametrize.remove_parametrizations(module, "weight", False).weight is original
    assert original[1, 0] == 0 and not parametrize.is_parametrized(module)


@pytest.mark.parametrize(
    "add", [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm]
)
def test_compiled_code_sees_each_parameter_being_replaced(add):
    module = add(layer())
    module(X)
    compiled = tg.compile(lambda x: module(x), strict="pure")
    for owner in list(module.eval().modules()):
        for name, old in owner._parameters.items():
            compiled(X)
            setattr(owner, name, nn.Parameter(tg.randn_like(old)))
            assert_allclose(compiled(X).tolist(), module(X).tolist())


def test_a_parametrization_must_keep_the_shape():
    module = layer()
    with pytest.raises(ValueError, match="unsafe=True"):
        parametrize.register_parametrization(module, "weight", nn.Flatten(0))
    assert list(module.state_dict()) == ["weight", "bias"]


def test_skip_init_uses_no_random_numbers():
    state = tg.get_rng_state()
    assert nn.utils.skip_init(nn.Linear, 2, 3).weight.shape == (3, 2)
    assert tg.get_rng_state() == state


def test_pruning_takes_its_amount_from_what_is_left():
    prune, layer = nn.utils.prune, nn.Linear(5, 4)
    weight = layer.weight
    prune.random_structured(layer, "weight", 1, dim=0)
    prune.random_unstructured(layer, "weight", 0.4)
    assert layer.weight.count_nonzero() == 9 and layer.weight_orig is weight
    for amount in 10, 1.5, -1:
        with pytest.raises(ValueError, match="amount"):
            prune.l1_unstructured(layer, "weight", amount)
    loaded = prune.identity(nn.Linear(5, 4), "weight")
    loaded.load_state_dict(layer.state_dict())
    assert prune.remove(layer, "weight").weight is weight and tg.equal(weight, loaded.weight)
