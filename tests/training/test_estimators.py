import functools
import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import neural_network
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import tinygrad_mlp as tg
from tests.training.jobs import bits, blobs, network
from tinygrad_mlp import nn
from tinygrad_mlp.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, y = blobs(120)
X = X.astype(float)
QUICK = {"hidden_layer_sizes": (8,), "learning_rate_init": 0.03, "max_iter": 30, "random_state": 0}


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_check_estimator(kind):
    check_estimator(kind((16,), learning_rate_init=0.03, max_iter=25), on_skip=None)


def test_the_defaults_are_scikit_learns():
    theirs = neural_network.MLPClassifier().get_params()
    del theirs["max_fun"]
    assert MLPClassifier().get_params() == theirs | {"module": None}


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "adam", "epsilon": 1e-14},  # the two add it before and after bias correction
        {"solver": "sgd", "activation": "logistic"},
        {"solver": "sgd", "momentum": 0.0, "learning_rate": "invscaling"},
        {"solver": "sgd", "momentum": 0.0, "learning_rate": "adaptive", "tol": 9, "max_iter": 99},
        {"solver": "adam", "epsilon": 1e-14, "tol": 9},
    ],
)
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("MLPClassifier", y),
        ("MLPClassifier", y > 0),
        ("MLPClassifier", X[:, :2] > 0),
        ("MLPRegressor", X[:, 0]),
        ("MLPRegressor", X[:, :2]),
    ],
)
def test_from_equal_weights_it_trains_as_scikit_learn_does(settings, name, targets):
    settings = QUICK | {"alpha": 0.5, "batch_size": 60, "shuffle": False, "max_iter": 6} | settings
    settings |= {"n_iter_no_change": 1 if "tol" in settings else 99}
    ours, theirs = twins(name, targets, settings)
    assert_alike(ours.fit(X, targets), theirs.fit(X, targets))


def twins(name, targets, settings):
    """Our estimator and scikit-learn's, which start from the same weights."""
    theirs = getattr(neural_network, name)(**settings)
    sizes = [4, 8, targets.shape[1] if targets.ndim > 1 else 3 if targets is y else 1]
    start = nn.MLP(sizes, settings.get("activation", "relu")).double()
    layers = iter(start.layers)
    theirs._init_coef = lambda *_: [p.detach().numpy().T.copy() for p in next(layers).parameters()]
    return getattr(tg.sklearn, name)(module=start, **settings), theirs


def assert_alike(ours, theirs):
    for name in "n_iter_", "t_", "n_layers_", "out_activation_":
        assert getattr(ours, name) == getattr(theirs, name)
    for mine, other in zip(
        ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True
    ):
        np.testing.assert_allclose(mine, other, atol=1e-6)
    method = "predict_proba" if hasattr(ours, "classes_") else "predict"
    np.testing.assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-6)


EXACT = QUICK | {"alpha": 1.0, "shuffle": False, "epsilon": 1e-14}


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("call", ["partial_fit", "fit"])
@pytest.mark.parametrize(("name", "targets"), [("MLPClassifier", y), ("MLPRegressor", X[:, :2])])
def test_calls_of_any_size_and_new_parameters_act_as_in_scikit_learn(solver, call, name, targets):
    settings = EXACT | {"solver": solver, "max_iter": 2, "warm_start": call == "fit"}
    pair = twins(name, targets, settings | {"learning_rate_init": 0.01})
    labels = {"classes": [0, 1, 2]} if (call, name) == ("partial_fit", "MLPClassifier") else {}
    changes = [{}, {}, {"alpha": 5.0}, {"batch_size": 50}, {"learning_rate_init": 0.003}]
    for rows, change in zip([3 if call == "fit" else 1, 120, 7, 101, 120], changes, strict=True):
        for model in pair:
            getattr(model.set_params(**change), call)(X[:rows], targets[:rows], **labels)
        assert_alike(*pair)
        if pair[0].batch_size == "auto":  # one batch an epoch, so the penalty is not interpolated
            np.testing.assert_allclose(pair[0].loss_curve_, pair[1].loss_curve_)


def test_the_adaptive_rate_counts_stalled_epochs_across_calls():
    settings = {"solver": "sgd", "momentum": 0.0, "learning_rate": "adaptive", "tol": 9}
    pair = twins("MLPRegressor", X[:, 0], EXACT | settings | {"n_iter_no_change": 2})
    for model in pair * 9:
        model.partial_fit(X, X[:, 0])
    assert_alike(*pair)


def test_a_new_activation_or_solver_is_taken_up():
    model = MLPRegressor(**QUICK, solver="lbfgs").fit(X, y)
    model.set_params(solver="adam", activation="tanh").partial_fit(X, y)
    (first, last), (inner, outer) = model.coefs_, model.intercepts_
    np.testing.assert_allclose(model.predict(X), (np.tanh(X @ first + inner) @ last + outer)[:, 0])


def test_the_step_is_compiled_whole_short_batches_included(monkeypatch):
    strict, steps = functools.partial(tg.compiler.compile, strict="pure"), []
    monkeypatch.setattr(tg.compiler, "compile", lambda f: steps.append(f) or strict(f))
    for kind in MLPClassifier, MLPRegressor:
        kind(batch_size=50, max_iter=10_000, tol=9, n_iter_no_change=1).fit(X, y)
    assert len(steps) == 2


def test_lbfgs_may_start_at_the_minimum():
    model = MLPRegressor((), solver="lbfgs", warm_start=True, random_state=0).fit(X, y)
    assert model.set_params(tol=0.1).fit(X, y).n_iter_ == 0


@pytest.mark.parametrize(
    "labels", [np.r_[3, y[1:]], np.arange(120) % 20, np.arange(120) == 7, np.arange(120) % 60]
)
def test_early_stopping_with_classes_too_small_to_share_out(labels):
    model = MLPClassifier(**QUICK, early_stopping=True).fit(X, labels)
    assert model.predict_proba(X).shape == (120, len(set(labels)))
    with pytest.raises(ValueError, match="too small"):
        model.fit(X[:10], labels[:10])


def test_early_stopping_keeps_the_best_weights_of_a_run_that_diverges():
    settings = {"solver": "sgd", "activation": "identity", "learning_rate_init": 9}
    with pytest.warns(ConvergenceWarning, match="diverged"):
        model = MLPRegressor(**QUICK | settings, early_stopping=True).fit(X, y)
    assert np.isfinite(model.predict(X)).all()
    with pytest.raises(FloatingPointError):
        MLPRegressor(**QUICK | settings).fit(X, y)


def test_writes_to_coefs_reach_the_network_and_training_leaves_old_ones_alone():
    model, other = (MLPRegressor(**QUICK | {"random_state": i}).fit(X, y) for i in (0, 1))
    model.coefs_, model.intercepts_ = other.coefs_, other.intercepts_
    assert np.array_equal(model.predict(X), other.predict(X))
    model.coefs_[1][:] = 0
    model.intercepts_[1] = [7]
    assert set(model.predict(X)) == {7}
    with pytest.raises(ValueError, match="shapes"):
        model.coefs_ = model.coefs_[::-1]
    before = model.coefs_
    assert model.partial_fit(X, y).coefs_[1].any()
    assert not before[1].any()


def test_columns_in_another_order_are_refused_as_in_scikit_learn():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = MLPRegressor(**QUICK).fit(frame, y)
    for method in model.predict, lambda data: model.partial_fit(data, y):
        with pytest.raises(ValueError, match="same order"):
            method(frame[list("dcba")])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_estimators_pickled_by_the_first_release_go_on():
    """The file holds three fitted estimators, each with five predictions. Never write it again."""
    saved = pickle.loads(Path(__file__).with_name("estimators-0.1.0.pickle").read_bytes())
    for (model, predictions), targets in zip(saved, [y, y, y > 0], strict=True):
        assert model.predict(X[:5]).tolist() == pytest.approx(predictions)
        before = bits(model.module_)
        warm = pickle.loads(pickle.dumps(model)).set_params(warm_start=True).fit(X, targets)
        model.set_params(solver="adam", early_stopping=False).partial_fit(X, targets)
        assert bits(warm.module_) != before != bits(model.module_)


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [({}, [101, 101]), ({"shuffle": False}, [200, 3]), ({"batch_size": 200}, [200, 3])],
)
def test_only_automatic_shuffled_batches_are_evened_out(settings, sizes):
    seen, module = [], nn.Linear(4, 3)
    module.register_forward_pre_hook(
        lambda m, args: seen.append(len(*args)) if m.training else None
    )
    MLPClassifier(module=module, max_iter=2, **settings).fit(*blobs(203))
    assert seen == 2 * sizes


def test_lbfgs_with_no_hidden_layer_is_ridge_regression():
    model = MLPRegressor((), solver="lbfgs", alpha=30, tol=1e-9).fit(X, y)
    centred = X - X.mean(0)
    exact = np.linalg.solve(centred.T @ centred + 30 * np.eye(4), centred.T @ y)
    np.testing.assert_allclose(model.coefs_[0][:, 0], exact, atol=1e-4)


def test_accuracy_on_breast_cancer():
    model = make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    assert cross_val_score(model, *load_breast_cancer(return_X_y=True)).mean() >= 0.964


def test_a_grid_search_over_modules_and_text_labels():
    module = network(dropout=0.1)
    before, labels = bits(module), np.array(["ant", "bee", "cat"])[y]
    choices = [module, lambda inputs, outputs: nn.Linear(inputs, outputs), None]
    search = GridSearchCV(MLPClassifier(**QUICK), {"module": choices}, cv=2, error_score="raise")
    search.fit(pd.DataFrame(X), labels)
    assert search.cv_results_["mean_test_score"].min() > 0.8
    assert bits(module) == before


def test_a_module_for_two_classes_may_give_two_outputs_but_not_five():
    model = MLPClassifier(module=nn.Linear(4, 2), **QUICK).fit(X, y == 0)
    assert model.score(X, y == 0) > 0.9
    assert model.predict_proba(X).shape == (120, 2)
    with pytest.raises(ValueError, match="5 outputs for 3 classes"):
        model.set_params(module=nn.Linear(4, 5)).fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    with pytest.raises(ValueError, match="2 outputs for 1 targets"):
        MLPRegressor(module=nn.Linear(4, 2)).fit(X, y)


@pytest.mark.parametrize("module", [None, lambda *_: nn.MLP([4, 8, 3], dropout=0.3)])
def test_random_state_decides_all_even_across_threads(module):
    def trained(seed):
        settings = QUICK | {"random_state": seed, "batch_size": 40, "max_iter": 5}
        return bits(MLPClassifier(module=module, **settings).fit(X, y).module_)

    before = tg.default_generator.get_state().item()
    results = joblib.Parallel(3, prefer="threads")(map(joblib.delayed(trained), [0, 0, 1]))
    assert results[0] == results[1] == trained(0) != results[2]
    assert tg.default_generator.get_state().item() == before


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_early_stopping_keeps_the_best_epoch(kind):
    settings = QUICK | {"early_stopping": True, "n_iter_no_change": 3, "validation_fraction": 0.3}
    model = kind(**settings | {"max_iter": 200}).fit(X, y)
    best = int(np.argmax(model.validation_scores_))
    assert best + 1 < model.n_iter_ < 200
    assert model.best_validation_score_ == model.validation_scores_[best]
    assert bits(model.module_) == bits(kind(**settings | {"max_iter": best + 1}).fit(X, y).module_)


def test_partial_fit_continues_through_a_pickle():
    model = MLPClassifier(**QUICK)
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(X, y)
    model.partial_fit(X, y, classes=[0, 1, 2])
    for _ in range(3):
        model = pickle.loads(pickle.dumps(model)).partial_fit(X, y)
    assert bits(model.module_) == bits(MLPClassifier(**QUICK | {"max_iter": 4}).fit(X, y).module_)
    with pytest.raises(ValueError, match="not among"):
        model.partial_fit(X, y + 1)
    with pytest.raises(ValueError, match="differs"):
        model.partial_fit(X, y, classes=[0, 1, 2, 3])
    with pytest.raises(ValueError, match="needs solver"):
        MLPRegressor(solver="lbfgs").partial_fit(X, y)


def test_a_warm_start_goes_on_and_an_unfinished_fit_warns():
    model = MLPRegressor(**QUICK | {"max_iter": 5}, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="max_iter=5"):
        model.fit(X, y).fit(X, y)
    assert len(model.loss_curve_) == 10
    assert model.loss_curve_[5] < model.loss_curve_[0] / 2


@pytest.mark.parametrize(
    "bad",
    [{"solver": "newton"}, {"alpha": -1}, {"batch_size": 0}, {"max_iter": 0}, {"activation": "x"}],
)
def test_bad_parameters_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        MLPClassifier(**bad).fit(X, y)
