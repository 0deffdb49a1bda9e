"""Every speed table of the manual: python benchmarks/speed [TABLE ...] [--only WORKLOAD ...]

It needs the peers: pip install ".[bench]". Run it while the machine does nothing else.
"""

import argparse
import compileall
import dataclasses
import statistics
import subprocess
import sys
import time
from pathlib import Path

import contest
import machine
from workloads import CUSTOM, STANDARD, Workload, random_workloads

import tinygrad_mlp as tg

NAMED = {work.name: work for work in STANDARD}
TARGETS = {
    "compiled": [12, 4.5, 5.5, 2.7, 2, 1.4, 5, 5],
    "accelerated": [6, 5, 5, 3, 2.3, 2, 4, 6],
    "eager": [1.7, 1.6, 1.7, 1.2, 1.1, 1.1, 1.3, 1.3],
    "fit": [6, 3, 4.5, 2, 1.6, 1.3],
}
TARGETS = {kind: dict(zip(NAMED, row, strict=False)) for kind, row in TARGETS.items()}
COMPILED, EAGER = "tinygrad_mlp.compiled", "tinygrad_mlp.eager"


def table(title, *columns):
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def short(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def micro(*seconds):
    return [short(1e6 * s) for s in seconds]


def against(ratio, target):
    return f"{short(ratio)} ({target}{'' if ratio >= target else ', missed'})"


def steps(options):
    peak = machine.peak_flops()
    table(
        f"One training step, µs (the machine's peak is {peak / 1e9:.0f} GFLOP/s)",
        *("Workload", "torch", "jax.jit", "Eager", "Compiled", "torch ÷ eager (target)"),
        *("Best peer ÷ compiled (target)", "Share of peak"),
    )
    results = {}
    for work in options.workloads:
        times = contest.race(["torch.eager", "jax.jit", EAGER, COMPILED], work)
        torch, jax, eager, compiled = results[work.name] = times
        row(
            work.name,
            *micro(*times),
            against(torch / eager, TARGETS["eager"][work.name]),
            against(min(torch, jax) / compiled, TARGETS["compiled"][work.name]),
            f"{work.flops() / compiled / peak:.0%}",
        )
    if options.chart:
        chart(results, options.chart)


def chart(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    names = ("torch, fused Adam", "jax.jit", "ours, eager", "ours, compiled")
    colours = ("#b0b0b0", "#707070", "#56b4e9", "#0072b2")
    for i, (name, colour) in enumerate(zip(names, colours, strict=True)):
        places = [n + (i - 1.5) * 0.2 for n in range(len(results))]
        axes.bar(
            places, [1e6 * times[i] for times in results.values()], 0.2, label=name, color=colour
        )
    axes.set(yscale="log", ylabel="µs a training step (lower is better)", ylim=(1, None))
    axes.set_xticks(range(len(results)), list(results))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2, loc="upper left")
    figure.savefig(path, dpi=110)


def loops(options):
    columns = "torch", "`tg.accelerate()`", "Ratio (target)", "`tg.compile`, replayed", "Ratio"
    table("An ordinary loop, µs a step", "Workload", *columns)
    contenders = ["torch.ordinary_loop", "tinygrad_mlp.accelerated", "tinygrad_mlp.replayed"]
    for work in options.workloads:
        torch, ours, replayed = contest.race(contenders, work, warm_up=2.0)
        ratio = against(torch / ours, TARGETS["accelerated"][work.name])
        row(work.name, *micro(torch, ours), ratio, *micro(replayed), short(torch / replayed))


def unrepeated(options):
    columns = "Eager, s", "Accelerated, s", "Ratio (at most 1.25)"
    table("Programs that replay cannot help, in a new process", "What", *columns)
    for what, plain, accelerated, count in [
        ("10,000 steps of changing shapes", "changing_shapes", "accelerated_shapes", 10_000),
        ("10,000 steps of changing branches", "changing_branches", "accelerated_branches", 10_000),
        ("A loop that ends after 20 steps", "ordinary_loop", "accelerated", 20),
    ]:
        eager, ours = (
            contest.cold(f"tinygrad_mlp.{name}", NAMED["tiny"], count)
            for name in (plain, accelerated)
        )
        row(what, short(eager), short(ours), short(ours / eager))


def scripts(options):
    columns = "Script", "torch, s", "`python -m tinygrad_mlp`, s", "Ratio (target)"
    table("Whole scripts, with start-up and an empty cache", *columns)
    for script in sorted(Path(__file__).with_name("scripts").glob("*.py")):
        torch, ours = (contest.whole(*way, script) for way in ([], ["-m", "tinygrad_mlp"]))
        row(script.stem, short(torch), short(ours), against(torch / ours, 2.5))


def fit(options):
    table("A step within an epoch, µs", "Workload", "lax.scan", "tg.fit", "Ratio (target)")
    for work in options.workloads:
        if work.name in TARGETS["fit"]:
            scan, ours = contest.race(["jax.scan", "tinygrad_mlp.fit"], work, count=1)
            row(work.name, *micro(scan, ours), against(scan / ours, TARGETS["fit"][work.name]))


def random(options):
    columns = "Kind", "Sizes", "Batch", "torch", "jax.jit", "Compiled", "Best peer ÷ ours (target)"
    table(f"Random networks from seed {options.seed}, µs a step", *columns)
    ratios = []
    for work in random_workloads(options.seed):
        same_masks = dataclasses.replace(work, dropout=0.0) if work.dropout else None
        contenders = ["torch.eager", "jax.jit", COMPILED]
        *peers, ours = contest.race(contenders, work, same_masks, rounds=5, count=1)
        ratios.append(min(peers) / ours)
        sizes = "-".join(map(str, work.sizes))
        row(work, sizes, work.batch, *micro(*peers, ours), against(ratios[-1], 1))
    row("Geometric mean", *[""] * 5, against(statistics.geometric_mean(ratios), 3))


def first(options):
    table(
        "The first two steps in a new process, ms", "Workload", "jax.jit", "Ours", "Ratio (target)"
    )
    for work in options.workloads:
        jax, ours = (contest.cold(contender, work, 2) for contender in ("jax.jit", COMPILED))
        row(work.name, short(1e3 * jax), short(1e3 * ours), against(jax / ours, 2))


def summary(ratios, mean, lowest):
    return f"{against(statistics.geometric_mean(ratios), mean)}; {against(min(ratios), lowest)}"


def custom(options):
    table(
        "One training step of other networks, ms",
        *("Workload", "torch", "jax.jit", "Eager", "Compiled", "`tg.accelerate()`"),
        *("torch ÷ eager", "Best peer ÷ compiled", "torch's loop ÷ accelerated"),
    )
    ratios = []
    for work in options.custom:
        contenders = ["torch.eager", "jax.jit", EAGER, COMPILED]
        times = torch, jax, eager, compiled = contest.race(contenders, work, rounds=5)
        peers = [torch, jax]
        if work.kind == "lstm_loop":  # compiled, a loop is up against torch's fused layer
            peers += contest.race(["torch.eager"], dataclasses.replace(work, kind="lstm"), rounds=5)
        contenders = ["torch.ordinary_loop", "tinygrad_mlp.accelerated"]
        warm_up = 10.0 if work.kind == "ode" else 4.0
        loop, accelerated = contest.race(contenders, work, rounds=5, warm_up=warm_up)
        ratios.append((torch / eager, min(peers) / compiled, loop / accelerated))
        row(work.name, *[short(1e3 * t) for t in (*times, accelerated)], *map(short, ratios[-1]))
    columns = zip(*ratios, strict=True)
    summaries = map(summary, columns, (1.1, 4.5, 3), (0.7, 1.5, 1.3))
    row("Geometric mean (target); lowest (target)", *[""] * 5, *summaries)


def custom_first(options):
    title = "The first two steps of other networks in a new process, ms"
    table(title, "Workload", "jax.jit", "Ours", "Ratio")
    ratios = []
    for work in options.custom:
        jax, ours = (contest.cold(contender, work, 2) for contender in ("jax.jit", COMPILED))
        ratios.append(jax / ours)
        row(work.name, short(1e3 * jax), short(1e3 * ours), short(jax / ours))
    row("Geometric mean (target); lowest (target)", "", "", summary(ratios, 1.8, 0.8))


def second(options):
    title = "The first two steps in a second process, from the disk cache, ms"
    table(title, "Workload", "First process", "Second process", "Ratio (target)")
    for work in (*options.workloads, *options.custom):
        cold, warm = contest.first_and_second(COMPILED, work, 2)
        row(work.name, short(1e3 * cold), short(1e3 * warm), against(cold / warm, 2))


LOOPING = "tinygrad_mlp.looping"


def long_loops(options):
    columns = "Loop", "Steps", "First step, ms", "Later steps, ms", "Peak memory, MB"
    table("A recurrent network of width 32 on batches of 8, in a new process", *columns)
    for what, form, lengths in [
        ("`tg.scan`", "scan", (100, 10_000)),
        ("`nn.LSTM`", "layer", (100, 10_000)),
        ("Python", "python", (100, 1000)),
        ("Python, with `out[t] = h`", "rows", (100, 1000)),
        ("The same, eager", "eager rows", (100, 1000)),
    ]:
        for job in [(form, steps) for steps in lengths]:
            first, (later,) = contest.cold(LOOPING, job, 1), contest.race([LOOPING], job, rounds=3)
            peak = measured("memory.peak", (LOOPING, job), 2)
            row(what, f"{job[1]:,}", short(1e3 * first), short(1e3 * later), short(peak / 1e6))


def import_seconds(module):
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def measured(contender, argument, count):
    with contest.Process() as process:
        process.ask(contender, argument)
        return process.time(count)[0]


def others(options):
    table("Other costs", "What", "Peer", "Peer's", "Ours", "Ratio (target)")

    def compare(what, peer, theirs, ours, target):
        row(what, peer, short(theirs), short(ours), against(theirs / ours, target))

    torch, ours = contest.race(["torch.scalar_graph", "tinygrad_mlp.scalar_graph"], 1000)
    compare(
        "An op of a scalar graph, forward and backward, µs", "torch", 1e3 * torch, 1e3 * ours, 2
    )
    for name in ("tiny", "tabular", "mnist"):
        jax, ours = contest.race(["jax.inference", "tinygrad_mlp.inference"], NAMED[name])
        compare(f"One-row inference, {name}, µs", "jax.jit", 1e6 * jax, 1e6 * ours, 5)
    rounds = [[import_seconds(module) for module in ("numpy", "tinygrad_mlp")] for _ in range(15)]
    numpy, ours = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    compare("Import, ms", "numpy", numpy, ours, 0.67)
    work = dataclasses.replace(NAMED["tabular"], activations=("tanh",))
    torch, ours = contest.race(
        ["torch.gradcheck", "tinygrad_mlp.gradcheck"], work, rounds=3, count=1
    )
    compare("gradcheck of a 30-64-64-2 tanh MLP, ms", "torch", 1e3 * torch, 1e3 * ours, 20)
    torch = measured("memory.peak", ("torch.eager", NAMED["wide"]), 10) / 1e6
    for contender in (EAGER, COMPILED):
        ours = measured("memory.peak", (contender, NAMED["wide"]), 10) / 1e6
        compare(
            f"Peak memory of wide steps, {contender.split('.')[1]}, MB", "torch", torch, ours, 1
        )
    (work,) = (work for work in CUSTOM if work.name == "transformer_512")
    peaks = (measured("memory.peak", (each, work), 3) / 1e6 for each in ("torch.eager", COMPILED))
    compare("Peak memory of transformer_512, compiled, MB", "torch", *peaks, 1)


def scaling(options):
    table("Ten times the work (at most 12)", "What", "Time", "Peak memory")
    rows = [Workload("rows", (30, 64, 64, 2), n) for n in (5_000, 50_000)]
    depths = [Workload("depth", (64,) * (n + 1), 256) for n in (10, 100)]
    cases = [("Ops of a scalar graph", "tinygrad_mlp.scalar_graph", (20_000, 200_000))]
    for contender in (EAGER, COMPILED):
        mode = contender.split(".")[1]
        cases += [(f"Rows, {mode}", contender, rows), (f"Depth, {mode}", contender, depths)]
    for what, contender, sizes in cases:
        times = [contest.race([contender], size, rounds=5, count=2)[0] for size in sizes]
        peaks = [measured("memory.peak", (contender, size), 3) for size in sizes]
        row(what, *(f"×{large / small:.1f}" for small, large in (times, peaks)))


def endurance(options):
    table("Long runs and busy machines", "What", "Measured")
    for what, function, count in [
        ("a million compiled steps", "compiled", 1_000_000),
        ("a million accelerated steps", "accelerated", 1_000_000),
        ("10,000 accelerated steps of changing shapes", "accelerated_shapes", 10_000),
        ("10,000 accelerated steps of changing branches", "accelerated_branches", 10_000),
    ]:
        grown = measured("memory.growth", (function, NAMED["tiny"]), count)
        row(f"Memory gained over {what}", f"{grown / 1e6:.1f} MB")
    grown = measured("memory.many_shapes", NAMED["tiny"], 1000)
    row("Memory gained over 1,000 new shapes through one function", f"{grown / 1e6:.1f} MB")
    used = measured("memory.idle", NAMED["mnist"], 100)
    row("CPU time in an idle second after compiled steps", f"{1e3 * used:.2f} ms")
    (quiet,) = contest.race([COMPILED], NAMED["mnist"])
    hogs = []
    try:
        for count in (1, 2):
            hogs.append(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            time.sleep(0.3)
            (busy,) = contest.race([COMPILED], NAMED["mnist"])
            row(
                f"Slowdown of mnist with {count} of the cores busy elsewhere",
                f"×{busy / quiet:.1f}",
            )
    finally:
        for hog in hogs:
            hog.kill()


TABLES = {
    f.__name__: f
    for f in (
        steps,
        loops,
        unrepeated,
        scripts,
        fit,
        custom,
        custom_first,
        random,
        first,
        second,
        long_loops,
        others,
        scaling,
        endurance,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default, all")
    names = [work.name for work in (*STANDARD, *CUSTOM)]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, default=1, help="of the random networks")
    parser.add_argument("--chart", type=Path, help="draw the first table to this file")
    options = parser.parse_args()
    options.workloads = [work for work in STANDARD if work.name in options.only]
    options.custom = [work for work in CUSTOM if work.name in options.only]
    compileall.compile_dir(Path(tg.__file__).parent, quiet=1)  # as installing it would
    print(machine.description())
    for name in options.tables or TABLES:
        TABLES[name](options)
