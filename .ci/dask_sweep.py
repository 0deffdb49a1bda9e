"""The manual's sweep on a local Dask cluster. It must find what a sweep in one process finds."""

import os

import joblib
import numpy as np
from dask.distributed import Client
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV

from tinygrad_mlp.sklearn import MLPClassifier


def scores(estimator, X, y):
    return {"accuracy": estimator.score(X, y), "process": os.getpid()}


def sweep(n_jobs):
    X, y = load_digits(return_X_y=True)
    grid = {"hidden_layer_sizes": [(16,), (32, 16)], "learning_rate_init": [3e-3, 1e-2]}
    estimator = MLPClassifier(batch_size=16, tol=0.01, random_state=0)
    search = GridSearchCV(estimator, grid, scoring=scores, refit="accuracy", cv=2, n_jobs=n_jobs)
    return search.fit(X / 16, y)


def splits(search, score):
    return np.array([search.cv_results_[f"split{i}_test_{score}"] for i in range(2)])


if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as c:
        workers = set(c.run(os.getpid).values())
        with joblib.parallel_config(backend="dask"):
            spread = sweep(n_jobs=-1)
    alone = sweep(n_jobs=1)
    assert set(splits(spread, "process").flat) <= workers
    np.testing.assert_array_equal(splits(spread, "accuracy"), splits(alone, "accuracy"))
    assert spread.best_score_ > 0.85
    print(f"The sweep on Dask agrees with one process: {spread.best_score_:.3f} accuracy.")
