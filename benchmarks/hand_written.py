"""gradcheck and scipy.optimize.check_grad on hand-written backpropagation, right and wrong.

python benchmarks/hand_written.py [--part bugs|right] [--seeds 20]

check_grad gives a number and no verdict. Here a gradient fails if that is over 1e-4 of its norm.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

# The programs are those of the tests.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import scipy.optimize

import tinygrad_mlp as tg
from tests.check.bugs import BUGS
from tests.check.programs import PROGRAMS
from tinygrad_mlp.check.by_hand.conventions import convention_of
from tinygrad_mlp.check.numeric.flat_function import MisshapenGradient
from tinygrad_mlp.check.subjects import subject_of


def opened(fn, inputs, options):
    convention = convention_of(fn, options.get("grad"), options.get("backward"))
    return subject_of(fn, inputs, convention=convention)


def for_scipy(subject):
    """A number and its gradient as functions of one vector: the glue that SciPy needs."""
    size = subject.first.y.size
    u = np.random.default_rng(0).normal(size=size) if size > 1 else np.ones(1)
    return lambda x: u @ subject.at(x).y, lambda x: subject.pullback(subject.at(x), u)[0]


def scipy_passes(program):
    with opened(*program) as subject:
        f, gradient = for_scipy(subject)
        try:
            error = scipy.optimize.check_grad(f, gradient, subject.x)
        except MisshapenGradient:
            return False
        return bool(error <= 1e-4 * np.linalg.norm(gradient(subject.x)))


def check(fn, inputs, options):
    return tg.gradcheck(fn, inputs, raise_exception=False, **options)


def moved(program, where):
    """The program with its weights at zero, or at a minimum. Its arrays change in place."""
    with opened(*program) as subject:
        x = np.zeros_like(subject.x)
        if where == "minimum":
            f, gradient = for_scipy(subject)
            # Where the data can be fitted exactly, the loss falls until it overflows.
            steps, limits = [subject.x], {"maxiter": 300, "ftol": 0, "gtol": 1e-10}
            scipy.optimize.minimize(
                f, subject.x, (), "L-BFGS-B", gradient, callback=steps.append, options=limits
            )
            x = next(x for x in steps[::-1] if np.isfinite(f(x)))
    for i, variable in zip(subject.chosen, subject.variables, strict=True):
        if variable.name != "x":
            subject.program.inputs[i].value[...] = variable.of(x)
    return program


def on_bugs():
    counts, seconds = Counter(), []
    for bug in BUGS:
        program, start = bug.load()(np.random.default_rng(1)), time.process_time()
        report = check(*program)
        seconds.append(time.process_time() - start)
        site = report.culprit and report.culprit.site
        line = "no line" if not site else "right line" if site.line == bug.line else "wrong line"
        counts.update([line if report.verdict == "wrong" else "missed"])
        counts["missed by check_grad"] += scipy_passes(program)
        if line == "wrong line" or report.verdict != "wrong":
            print(f"  {bug}: {report.verdict}, {site}")
    print(f"{len(BUGS)} bugs in {len(PROGRAMS)} programs: {dict(counts)}")
    print(f"CPU seconds for one: median {np.median(seconds):.2f}, most {max(seconds):.1f}")


def on_right_programs(seeds):
    for where in ("random", "zero", "minimum"):
        counts = Counter()
        for make in PROGRAMS:
            for seed in range(seeds):
                program = make(np.random.default_rng(seed))
                if where == "minimum" and "grad" not in program[2]:
                    break  # a layer has no loss
                report = check(*(program if where == "random" else moved(program, where)))
                counts.update([report.verdict])
                counts["false alarms of check_grad"] += not scipy_passes(program)
                if not report:
                    print(f"  {make.__name__}, seed {seed}: {report.verdict}: {report.reason}")
        print(f"Right programs at {where} weights: {dict(counts)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["bugs", "right"])
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    if options.part != "right":
        on_bugs()
    if options.part != "bugs":
        on_right_programs(options.seeds)
