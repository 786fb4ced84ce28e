"""Runs one program on every rank: first on plain data parallelism, then under ZeRO-3. Both must see the same."""

import os
import subprocess
import sys
import textwrap

import deepspeed
import torch
import torch.distributed as dist
from harness import device, ds_config, rank, seeded, sgd
from torch import nn

import zero3_shim
from zero3_shim.rehearse.parity import whole_weights
from zero3_shim.rehearse.ranks import run_ranks

CACHED = {"stage3_prefetch_bucket_size": 10**5, "reduce_bucket_size": 10**5}
STREAMED = {
    "stage3_max_live_parameters": 200,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 100,
    "reduce_bucket_size": 100,
}


class Plain:
    """An engine's interface, on gradients that are averaged by hand."""

    def __init__(self, module, accumulation=1):
        self.module, self.accumulation, self.micro_steps = module.to(device()), accumulation, 0
        self.optimizer = sgd(module)

    def __call__(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def backward(self, loss):
        (loss / self.accumulation).backward()

    def zero_grad(self):
        self.module.zero_grad()

    def step(self):
        self.micro_steps += 1
        if self.micro_steps % self.accumulation == 0:
            for param in self.optimizer.param_groups[0]["params"]:
                gradient = torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
                dist.all_reduce(gradient)
                param.grad = gradient / dist.get_world_size()
            self.optimizer.step()
            self.module.zero_grad()

    def destroy(self):
        pass


def starter(config=None, accumulation=1, patch=True, skip=()):
    """A function that gives a model its engine: a plain one if there is no `config`."""

    def start(model, trains=True):
        if config is None:
            return Plain(model, accumulation) if trains else model.to(device())
        if patch:
            zero3_shim.patch(model, skip)
        return deepspeed.initialize(model=model, optimizer=sgd(model) if trains else None, config=config)[0]

    start.is_plain, start.accumulation = config is None, accumulation
    return start


def assert_close(actual, expected, what=""):
    assert len(actual) == len(expected), what
    for index, (seen, wanted) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(
            seen,
            wanted,
            rtol=1e-4,
            atol=1e-5,
            check_device=False,
            msg=lambda text: f"{what} {index}: {text}",  # noqa: B023
        )


def check_program(program, ranks=2, sizes=(CACHED, STREAMED), timeout=60, skip=(), patch=True, **options):
    """`program(start)` returns what it saw, as a list. It runs once for each of `sizes`."""
    accumulation, top_level = options.get("accumulation", 1), options.pop("top_level", {})

    def job():
        expected = seeded(lambda: program(starter(None, accumulation)))
        for limits in sizes:
            start = starter(ds_config(**limits | options) | top_level, accumulation, patch, skip)
            assert_close(seeded(lambda: program(start)), expected, f"with {limits}, result")  # noqa: B023

    run_ranks(job, ranks, timeout)


def training(build, loss_of=None, after=None, before=None, steps=5):
    """A program that sees its losses, what `after(engine, step)` returns after each step, and its last weights."""

    def program(start):
        engine = start(build())
        seen = [before(engine)] if before else []
        for step in range(steps):
            loss = (loss_of or squared_error)(engine, step)
            engine.backward(loss)
            engine.step()
            seen += [loss.detach(), after and after(engine, step)]
        return [*seen, whole_weights(engine.module)]

    return program


def inputs(step, rows=4):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(100 * step + rank())).to(device())


def squared_error(engine, step):
    return (engine(inputs(step)) - inputs(step + 50)).square().mean()


@torch.no_grad()
def evaluated(engine):
    return engine(inputs(99))


def all_reduce(group=None):
    total = torch.ones(1, device=device())
    dist.all_reduce(total, group=group)
    return total.item()


def mlp(*middle):
    ends = [nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()], [nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)]
    return nn.Sequential(*ends[0], *middle, *ends[1])


class Custom(nn.Module):
    """A module made of a function of (module, input), and its parts. A tuple stands for a weight of that shape."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part) / 3) if isinstance(part, tuple) else part)

    def forward(self, x):
        return self.function(self, x)


def scale_shard(param, factor, ranks=None):
    """Through the shards of some ranks, which needs no communication."""
    ranks = range(dist.get_world_size()) if ranks is None else ranks
    if hasattr(param, "ds_id"):
        if rank() in ranks:
            param.ds_tensor.data.mul_(factor)
    else:
        size = -(-param.numel() // dist.get_world_size())
        for owner in ranks:
            param.data.view(-1)[owner * size :][:size].mul_(factor)


def real_processes(body, tmp_path):
    """Forked ranks do not run exit handlers. These are CPU ranks that meet through a file, not a TCP store."""
    script = textwrap.dedent(f"""
        import os, sys, time, deepspeed, torch, zero3_shim
        deepspeed.ops.__compatible_ops__ = {{"deepspeed_shm_comm": False}}
        rank, folder = int(os.environ["RANK"]), "{tmp_path}"
        torch.distributed.init_process_group("gloo", f"file://{{folder}}/store", rank=rank, world_size=2)
        with deepspeed.zero.Init(dtype=torch.float):
            model = torch.nn.Linear(5, 3)
        zero3_shim.patch(model)
        torch.nn.init.ones_(model.weight)
    """) + textwrap.dedent(body)
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    environments = [os.environ | place | {"RANK": number, "LOCAL_RANK": number} for number in "01"]
    return [subprocess.Popen([sys.executable, "-c", script], env=env, stderr=subprocess.PIPE) for env in environments]
