"""Tell malignant tumours from benign ones, with dropout and early stopping.

The data is scikit-learn's copy of the Wisconsin diagnostic set (Wolberg, Street and Mangasarian).
"""

from pathlib import Path

from common import run, save
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import tinygrad_mlp as tg
from tinygrad_mlp import nn


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    X, benign = load_breast_cancer(return_X_y=True)
    y = 1.0 - benign
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=0)
    X, X_valid, y, y_valid = train_test_split(X, y, stratify=y, random_state=0)
    scale = StandardScaler().fit(X).transform  # from the training rows alone

    model = nn.MLP([30, 32, 16, 1], dropout=0.2)
    history = tg.fit(
        model,
        scale(X),
        y,
        loss=nn.BCEWithLogitsLoss(),
        epochs=30 if quick else 500,
        validation=(scale(X_valid), y_valid),
        early_stopping=20,
        progress=not quick,
    )
    print(f"Kept epoch {history.best_epoch + 1} of {history.epochs}")

    model.eval()
    with tg.no_grad():
        flagged = (model(scale(X_test)).sigmoid() > 0.5).numpy().ravel()
    accuracy, recall = (flagged == y_test).mean(), flagged[y_test == 1].mean()
    print(f"Test accuracy {accuracy:.3f}; {recall:.1%} of the malignant tumours were found")

    figure = Figure(figsize=(6, 4), layout="constrained")
    history.plot(figure.subplots())
    save(figure, out / "breast_cancer.png")
    return {"accuracy": accuracy, "recall": recall}


if __name__ == "__main__":
    run(main)
