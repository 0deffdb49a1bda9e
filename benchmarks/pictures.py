"""How long large graphs take to draw, how heavy their pages are, and how quick in a browser.

    python benchmarks/pictures.py [chromium] [firefox]

Drawing is timed in CPU seconds, from ``tg.draw`` to the saved file, after ``backward()``. Each
browser that is named opens each page, and takes 60 steps spread over both passes. A step is timed
until the next frame has been drawn. A browser's times are each the best of three.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.viz.browsers import launch, visit

STEPS = """
const done = arguments[0], slider = document.getElementById("slider"), times = [];
const drawn = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
(async () => {
  for (const share of [0.1, 0.4, 0.6, 0.9]) {
    slider.value = Number(slider.min) + share * (slider.max - slider.min);
    slider.dispatchEvent(new Event("input"));
    for (let i = 0; i < 15; i++) {
      await drawn();
      const start = performance.now();
      document.getElementById("next").click();
      await drawn();
      times.push(performance.now() - start);
    }
  }
  done(times);
})();
"""


def chain(choices):
    y = x = tg.tensor(0.5, requires_grad=True)
    for choice in choices:
        y = y.sin() if choice == 0 else y * 1.01 if choice == 1 else y + x
    return y


def rnn(ops):
    W, h = (tg.randn(16, 16) / 5).requires_grad_(), tg.zeros(8, 16)
    for _ in range(ops // 3):
        h = (h @ W + tg.randn(8, 16)).tanh()
    return h.sum()


def mlp(sizes):
    return F.cross_entropy(nn.MLP(sizes, "tanh")(tg.randn(64, sizes[0])), np.arange(64) % 10)


def random_choices(count):
    return np.random.default_rng(0).integers(3, size=count)


GRAPHS = {
    "784-1024-256-10 MLP": lambda: mlp([784, 1024, 256, 10]),
    "250 layers of 64": lambda: mlp([64] * 251),
    "20,000 ops of an unrolled RNN": lambda: rnn(20_000),
    "20,000 scalar ops in random order": lambda: chain(random_choices(20_000)),
    "100,000 scalar ops in a loop": lambda: chain(np.arange(100_000) % 3),
}


def drawing(loss, path):
    start = time.process_time()
    tg.draw(loss).save(path)
    return f"{time.process_time() - start:.2f} s"


def browsing(browser, path):
    openings, runs = [], []
    for _ in range(3):
        visit(browser, path)
        openings.append(browser.execute_script("return performance.now()") / 1000)
        runs.append(browser.execute_async_script(STEPS))
    steps = np.min(runs, axis=0)
    return f"{min(openings):.2f} s, {np.median(steps):.0f} / {max(steps):.0f} ms"


def main(names):
    tg.manual_seed(0)
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        pages = {name: Path(folder, f"{i}.html") for i, name in enumerate(GRAPHS)}
        for name, page in pages.items():
            (loss := GRAPHS[name]()).backward()
            rows[name] = [drawing(loss, page.with_suffix(".svg")), drawing(loss, page)]
            rows[name].append(f"{page.stat().st_size / 1e6:.2f} MB")
        for program in names:
            with launch(program) as browser:
                for name, page in pages.items():
                    rows[name].append(browsing(browser, page))
    head = ["Graph", "SVG", "HTML", "Its size"]
    head += [f"{program.capitalize()}: opens, median / slowest step" for program in names]
    for row in head, ["---"] * len(head), *([name, *cells] for name, cells in rows.items()):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
