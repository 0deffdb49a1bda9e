"""``python -m tinygrad_mlp``, which runs a PyTorch program."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tinygrad_mlp as tg

ROOT = str(Path(tg.__file__).parent.parent)


@pytest.fixture
def run(tmp_path):
    """Runs Python in a folder where another torch is installed."""
    (site := tmp_path / "site").mkdir()
    (site / "torch.py").write_text("raise SystemExit('the other torch')")
    (site / "sitecustomize.py").write_text("import sys; sys.customised = True")
    (tmp_path / "job").mkdir()

    def python(*arguments, **files):
        for name, text in files.items():
            (tmp_path / "job" / f"{name}.py").write_text(textwrap.dedent(text))
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([ROOT, str(site)])}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return python


def test_torch_and_its_submodules_are_ours(run):
    main = """
        import importlib.util, pickle, library
        import torch.nn.functional as F, torch.backends.cudnn as cudnn, torch.multiprocessing as mp
        from torch.optim.optimizer import Optimizer
        from torch.utils.data.dataloader import DataLoader
        import tinygrad_mlp as tg
        assert library.torch is tg and F is tg.nn.functional and cudnn is tg.backends.cudnn
        assert (Optimizer, DataLoader) == (tg.optim.Optimizer, tg.DataLoader) and mp.Queue
        assert F.__spec__.name == F.__name__ == "tinygrad_mlp.nn.functional"
        assert tg.__version__.startswith("2.") and b"torch" not in pickle.dumps(tg.nn.ReLU())
        assert importlib.util.find_spec("torch.signal") is None
    """
    result = run("-m", "tinygrad_mlp", "job/main.py", main=main, library="import torch")
    assert result == (0, "", "")


@pytest.mark.parametrize(
    "program", [["job/main.py"], pytest.param(["-m", "job.main"], marks=pytest.mark.slow)]
)
def test_a_program_cannot_tell_the_command_from_python(run, program, tmp_path):
    main = """
        import sys
        print(sys.argv, sys.path, __name__, __file__, sys.customised, sys.warnoptions)
        print("torch" in sys.modules, sys.stdout.write_through)
        {}["key"]
    """
    (tmp_path / "job" / "__init__.py").touch()
    options, arguments = ["-u", "-Wignore"], [*program, "--eager", "-h", "a b"]
    expected = run(*options, *arguments, main=main)
    assert expected[0] == 1 and "KeyError" in expected[2]
    assert run(*options, "-m", "tinygrad_mlp", *arguments) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["import torch.signal", "import torch; torch.stft", "import torch.nn as nn; nn.Foo"]
)
def test_a_name_that_we_lack(run, line):
    status, _, error = run("-m", "tinygrad_mlp", "-c", line)
    assert status == 1 and "tinygrad_mlp, which lacks this name" in error


def test_what_is_left_out_can_be_imported_but_not_called(run):
    main = """
        import torch, torch.fft, torch.distributed.nn, torch.cuda.amp
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.nn.parallel.distributed import DistributedDataParallel
        from torch.utils.data import DistributedSampler
        from torch.nn import _reduction
        from torch.utils.data.dataloader import _BaseDataLoaderIter
        assert _reduction.legacy_get_string(False, True) == "sum" and not hasattr(torch, "_six")
        def convert(x: torch.TensorType | None, make=torch.complex) -> torch.SymInt: pass
        class Sampler(DistributedSampler): pass
        kinds = FullyShardedDataParallel, DistributedDataParallel, torch.fx.GraphModule
        assert not isinstance(torch.nn.ReLU(), kinds) and torch.distributed.ReduceOp.SUM
        assert not torch.distributed.is_available() and torch.cuda.amp is torch.cuda.amp
        with torch.profiler.record_function("a"):
            assert torch._dynamo.disable(abs)(-1) == 1
        for function in Sampler, torch.fft.rfft, torch.cuda.FloatTensor:
            try:
                function(torch.ones(1))
            except NotImplementedError as error:
                print(str(error).split()[2])
    """
    names = "torch.utils.data.DistributedSampler.\ntorch.fft.rfft.\ntorch.cuda.FloatTensor.\n"
    assert run("-m", "tinygrad_mlp", "job/main.py", main=main) == (0, names, "")


@pytest.mark.slow
def test_a_library_borrows_the_line_search(run):
    main = """
        import torch
        from torch.optim.lbfgs import _strong_wolfe
        def along(x, t, d):
            lengths.append(t)
            return (x + t * d).square().sum(), 2 * (x + t * d)
        lengths, x = [], torch.tensor([3.0, 4.0])
        loss, grad, t, count = _strong_wolfe(along, x, 0.2, -x, 25.0, 2 * x, -50.0, c2=0.01)
        assert abs(t - 1) < 0.01 and count == len(lengths) > 1
        torch.testing.assert_close((loss, grad), along(x, t, -x))
    """
    assert run("-m", "tinygrad_mlp", "job/main.py", main=main) == (0, "", "")


@pytest.mark.slow
def test_safetensors_takes_this_for_torch(run):
    main = """
        import numpy as np, safetensors, torch, torch.nn as nn
        from safetensors.torch import load, load_file, load_model, save, save_file, save_model
        def tied():
            model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
            model[1].weight = model[0].weight
            return model
        saved, loaded = tied(), tied()
        save_model(saved, "model")
        load_model(loaded, "model")
        torch.testing.assert_close(loaded.state_dict(), saved.state_dict())
        tensors = {"a": torch.randn(2, 3), "b": torch.tensor(True), "c": torch.zeros(0, 2)}
        save_file(tensors, "file")
        for found in load_file("file"), load(save(tensors)), torch.load("file"):
            torch.testing.assert_close(found, tensors)
        load_file("file")["a"].zero_()
        with safetensors.safe_open("file", "pt") as file:
            assert torch.equal(file.get_slice("a")[1:], tensors["a"][1:])
        header = b'{"x":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]}}'
        data = len(header).to_bytes(8, "little") + header + np.uint16([0x3F80, 0xC020]).tobytes()
        with open("halves", "wb") as file:
            file.write(data)
        assert load_file("halves")["x"].tolist() == load(data)["x"].tolist() == [[1, -2.5]]
    """
    assert run("-m", "tinygrad_mlp", "job/main.py", main=main) == (0, "", "")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--eager"]])
def test_it_is_accelerated_unless_eager(run, options):
    line = "import torch; print(torch.core.modes.active_replayer.get() is None)"
    assert run("-m", "tinygrad_mlp", *options, "-c", line) == (0, f"{bool(options)}\n", "")


@pytest.mark.slow
def test_children_get_the_same_torch(run):
    main = """
        import multiprocessing, sys, torch
        def work(x):
            return torch.__name__, (x * 2).item()
        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(work, [torch.ones(1)]) == ("tinygrad_mlp", 2)
            sys.exit(7)
    """
    assert run("-m", "tinygrad_mlp", "job/main.py", main=main) == (7, "", "")


@pytest.mark.slow
def test_libraries_that_only_look_for_torch(run):
    main = """
        import torch, joblib, scipy.stats, sklearn.metrics, matplotlib.figure, library
        x = torch.arange(4.0)
        assert sklearn.metrics.mean_absolute_error(x, x + 1) == 1 and scipy.stats.tmean(x) == 1.5
        assert matplotlib.figure.Figure().add_subplot().plot(x, x)[0].get_ydata()[-1] == 3
        assert joblib.Parallel(2)([joblib.delayed(library.name)()]) == ["tinygrad_mlp"]
    """
    library = "import torch\ndef name(): return torch.__name__"
    assert run("-m", "tinygrad_mlp", "job/main.py", main=main, library=library) == (0, "", "")


def test_nothing_is_aliased_without_the_command(run):
    assert run("-c", "import tinygrad_mlp.aliasing, torch") == (1, "", "the other torch\n")


@pytest.mark.parametrize("arguments", [[], ["--fast", "main.py"]])
def test_usage(run, arguments):
    status, _, error = run("-m", "tinygrad_mlp", *arguments)
    assert status == 2 and error.startswith("usage:")
