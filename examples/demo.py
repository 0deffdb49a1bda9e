"""Train an MLP on handwritten digits, check its gradients, and draw its graph.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

from pathlib import Path

from common import run
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim


def main(quick=False, out=Path("out")):
    tg.manual_seed(0)
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, stratify=y, random_state=0)

    model = nn.MLP([64, 64, 10], activation="relu")
    history = tg.fit(
        model,
        X,
        y,
        loss=F.cross_entropy,
        optimizer=optim.Adam(model.parameters(), lr=3e-3),
        epochs=10 if quick else 60,
        validation=(X_test, y_test),
        metrics=["accuracy"],
        progress=not quick,
    )
    accuracy = history["val_accuracy"][-1]
    print(f"Held-out accuracy: {accuracy:.3f} on {len(y_test)} digits")

    report = tg.gradcheck(lambda model: F.cross_entropy(model(X[:8]), y[:8]), model)
    print(report)

    model.zero_grad()
    loss = F.cross_entropy(model(X[:8]), y[:8])
    loss.backward()
    out.mkdir(parents=True, exist_ok=True)
    picture = tg.draw(loss)
    try:
        path = picture.save(out / "graph.svg")
    except ImportError as error:  # the explorer needs no Graphviz
        print(error)
        path = picture.save(out / "graph.html")
    print(f"The graph is in {path}")
    return {"accuracy": accuracy, "gradients_ok": bool(report)}


if __name__ == "__main__":
    run(main)
