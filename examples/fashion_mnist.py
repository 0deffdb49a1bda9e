"""Train 784-256-128-100-10 on Fashion-MNIST for ten epochs, in native code.

The data (Han Xiao, Kashif Rasul and Roland Vollgraf, Zalando Research) comes from
`apt install dataset-fashion-mnist`, or from any folder with the four IDX files: --data FOLDER.
"""

import gzip
import time
from pathlib import Path

import numpy as np
from common import run

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def read_idx(path):
    """An array of bytes in the IDX format, gzipped or not."""
    packed = path.with_name(f"{path.name}.gz")
    if not (path.exists() or packed.exists()):
        raise SystemExit(f"No {packed}. Install dataset-fashion-mnist, or give --data FOLDER.")
    content = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def load(folder, part):
    images = read_idx(folder / f"{part}-images-idx3-ubyte")
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte")
    return images.reshape(len(images), -1) / np.float32(255), labels


def main(quick=False, out=Path("out"), data=DEBIAN):
    tg.manual_seed(0)
    (X, y), test = load(data, "train"), load(data, "t10k")
    if quick:
        X, y = X[:6400], y[:6400]

    model = nn.MLP([784, 256, 128, 100, 10], activation="relu")
    start = time.perf_counter()
    history = tg.fit(
        model,
        X,
        y,
        loss=F.cross_entropy,
        optimizer=optim.Adam(model.parameters(), lr=1e-3),
        epochs=2 if quick else 10,
        batch_size=128,
        validation=test,
        metrics=["accuracy"],
        compile=True,
        progress=not quick,
    )
    seconds, accuracy = time.perf_counter() - start, history["val_accuracy"][-1]
    print(f"Test accuracy {accuracy:.4f} after {history.epochs} epochs, in {seconds:.1f} s")

    out.mkdir(parents=True, exist_ok=True)
    tg.save(model.state_dict(), out / "fashion_mnist.safetensors")
    return {"accuracy": accuracy, "seconds": seconds}


if __name__ == "__main__":
    run(main, data={"type": Path, "default": DEBIAN, "help": "the folder with the IDX files"})
