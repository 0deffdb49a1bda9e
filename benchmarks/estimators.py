"""Accuracy and time of our estimators beside scikit-learn's.

    python benchmarks/estimators.py [--data FOLDER] [--rounds 3] [--skip-fashion]

Each measurement has a fresh process, so ours always pays for loading LLVM and for compiling.
Both libraries get the same parameters. Times are medians, for the same number of epochs.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import fashion_mnist

LIBRARIES = "tinygrad_mlp.sklearn", "sklearn.neural_network"
NEVER_STOP = {"n_iter_no_change": 10**6, "random_state": 0}


def estimator(library, kind="MLPClassifier", **parameters):
    warnings.simplefilter("ignore", ConvergenceWarning)
    return getattr(importlib.import_module(library), kind)(**parameters)


def small_data(name):
    return getattr(datasets, f"load_{name}")(return_X_y=True)


def cross_validated(library, name, seeds):
    """Accuracy over five folds, with default parameters, as a mean over seeds."""
    models = (estimator(library, random_state=seed) for seed in range(seeds))
    pipelines = (make_pipeline(StandardScaler(), model) for model in models)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return statistics.mean(
        cross_val_score(p, *small_data(name), cv=folds).mean() for p in pipelines
    )


def timed(model, train, test):
    start = time.perf_counter()
    model.fit(*train)
    return time.perf_counter() - start, model.score(*test)


def fit_small(library, name):
    X, y = small_data(name)
    data = StandardScaler().fit_transform(X), y
    kind = "MLPRegressor" if name == "diabetes" else "MLPClassifier"
    return timed(estimator(library, kind, max_iter=200, **NEVER_STOP), data, data)


def fit_fashion(library, folder):
    parameters = {"hidden_layer_sizes": (256, 128, 100), "batch_size": 128, "max_iter": 10}
    data = [fashion_mnist.load(folder, part) for part in ("train", "t10k")]
    return timed(estimator(library, **parameters, **NEVER_STOP), *data)


def alone(function, *args):
    os.environ["TINYGRAD_MLP_CACHE"] = ""  # so each fit compiles afresh
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def race(label, function, argument, rounds):
    results = [[alone(function, library, argument) for library in LIBRARIES] for _ in range(rounds)]
    ours, theirs = (statistics.median(r[i][0] for r in results) for i in (0, 1))
    scores = " | ".join(f"{score:.3f}" for _, score in results[0])
    print(f"| {label} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} | {scores} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-fashion", action="store_true")
    options = parser.parse_args()

    print("| 5-fold accuracy | ours | scikit-learn |\n|---|---|---|")
    for name in "breast_cancer", "digits":
        scores = [alone(cross_validated, library, name, options.rounds) for library in LIBRARIES]
        print(f"| {name} | {scores[0]:.4f} | {scores[1]:.4f} |", flush=True)

    print("\n| fit | ours, s | scikit-learn, s | speed-up | our score | its score |")
    print("|---" * 6 + "|")
    for name in "iris", "diabetes", "breast_cancer", "digits":
        race(f"{name}, 200 epochs (training score)", fit_small, name, options.rounds)
    if not options.skip_fashion:
        race("Fashion-MNIST, 10 epochs (test score)", fit_fashion, options.data, options.rounds)


if __name__ == "__main__":
    main()
