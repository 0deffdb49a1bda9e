"""PyTorch's contenders: the same scripts as ours, with fused Adam."""

import torch
import with_tinygrad_mlp as scripts


def eager(work):
    return scripts.stepping(scripts.training_step(work, torch, fused=True), work, torch)


def ordinary_loop(work):
    return scripts.ordinary_loop(work, torch, fused=True)


def scalar_graph(ops):
    return scripts.scalar_graph(ops, torch)


def gradcheck(work):
    model, x = scripts.network(work, torch).double(), torch.tensor(work.data()[0][0]).double()
    names, parameters = zip(*model.named_parameters(), strict=True)

    def outputs(*values):
        return torch.func.functional_call(model, dict(zip(names, values, strict=True)), (x,))

    check = torch.autograd.gradcheck
    return lambda count: float(all(check(outputs, parameters) for _ in range(count)))
