"""Every way to write to a weight has the effect that it has on one GPU, whatever is cached; or it is refused."""

import deepspeed
import numpy as np
import pytest
import torch
from deepspeed.runtime.zero import GatheredParameters
from harness import device, ds_config, needs, rank, slow_on_older_stacks, start_engine
from programs import STREAMED, Custom, check_program, evaluated, mlp, scale_shard, squared_error, training
from torch import nn

import zero3_shim
from zero3_shim.rehearse.parity import whole_weights
from zero3_shim.rehearse.ranks import RanksFailed, run_ranks
from zero3_shim.runtime.lazy import read_on_host

pytestmark = pytest.mark.stacks


def half_frozen(*middle):
    model = mlp(*middle)
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("writers", [None, [1]], ids=["every rank", "one rank"])
@slow_on_older_stacks
def test_a_write_to_shards_is_seen_by_passes_reads_and_gathers(writers):
    def after(engine, step):
        weight = engine.module[0].weight
        seen = [evaluated(engine)]
        for read in (lambda: weight.sum(), lambda: whole_weights(engine.module), lambda: None):
            scale_shard(weight, 0.9, writers)
            seen.append(read())
        return seen

    check_program(training(half_frozen, after=after), ranks=3)


@slow_on_older_stacks
def test_a_write_through_an_alias_that_is_older_than_patch():
    def program(start):
        model = half_frozen()
        if not start.is_plain:
            deepspeed.zero.Init(module=model, config_dict_or_path=ds_config(), dtype=torch.float)
        alias = getattr(model[0].weight, "ds_tensor", model[0].weight).data
        if start.is_plain:
            alias = model.to(device())[0].weight.data
        return training(lambda: model, after=lambda engine, step: alias.mul_(0.9) is None)(start)

    check_program(program)


def test_a_rank_that_writes_its_shard_and_reads_alone_leaves_no_stale_copy_elsewhere():
    def after(engine, step):
        scale_shard(engine.module[0].weight, 0.5, [0])
        seen = evaluated(engine) if rank() == 0 else None
        torch.distributed.barrier()
        return seen

    check_program(training(half_frozen, after=after))


@slow_on_older_stacks
def test_a_write_to_shards_in_the_middle_of_a_pass():
    def momentum_tower(module, x):
        scale_shard(module.tower.weight, 0.9)
        return module.tower(x)

    def build():
        return mlp(Custom(momentum_tower, tower=nn.Linear(8, 8).requires_grad_(False)))

    check_program(training(build))


def swap_in_and_back(engine, step):
    params = list(engine.module.parameters())
    backup = [param.data for param in params]
    for param in params:
        param.data = param.data.clone() * 0.5
    seen = evaluated(engine)
    for param, old in zip(params, backup, strict=True):
        param.data = old
    return seen


def swap_two(engine, step):
    first, second = engine.module[0].weight, engine.module[3].weight
    first.data, second.data = second.data, first.data


def write_with_no_modifier_rank(engine, step):
    weight = engine.module[0].weight
    with GatheredParameters([weight]):
        weight.data[:2].mul_(0.5)


def write_on_the_last_rank(block):
    def after(engine, step):
        layer = engine.module[0]
        with block(layer):
            if rank() == 1 or not hasattr(layer.weight, "ds_id"):
                layer.weight.data.fill_(0.1 * step)
        torch.distributed.barrier()

    return after


def write_unseen(engine, step):
    """As a kernel does through a pointer."""
    weight = engine.module[0].weight
    with GatheredParameters([weight]):
        torch.empty(0, device=device()).set_(weight.untyped_storage())[:64].mul_(0.5)


@pytest.mark.parametrize(
    "after",
    [
        swap_in_and_back,
        swap_two,
        write_with_no_modifier_rank,
        write_on_the_last_rank(zero3_shim.gathered),
        write_on_the_last_rank(lambda layer: GatheredParameters(layer.parameters())),
        write_unseen,
    ],
)
def test_writes_between_steps(after):
    check_program(training(mlp, after=after, steps=3))


def clamp(module, x):
    module.weight.data.clamp_(-0.2, 0.2)
    return x @ module.weight


def assign(module, x):
    output = x @ module.weight.detach().clone()
    module.weight.data = module.weight.data * 0.9 + 0.01
    return output


def borrow(module, x):
    original = module.weight.data
    module.weight.data = original.sign() / 4
    output = x @ module.weight.clone()
    module.weight.data = original
    return output


def write_to_a_child(module, x):
    module.child.weight.data.mul_(0.9)
    return module.child(x)


@pytest.mark.parametrize("forward", [clamp, assign, borrow, write_to_a_child])
def test_a_write_through_data_in_a_forward(forward):
    def build():
        return mlp(Custom(forward, weight=(8, 8), child=nn.Linear(8, 8)))

    check_program(training(build, after=lambda engine, step: evaluated(engine)))


@slow_on_older_stacks
def test_ranks_that_write_to_different_rows_in_a_forward():
    """One GPU would renormalise the rows of every rank's batch."""

    def job():
        torch.manual_seed(0)
        table = zero3_shim.patch(nn.Embedding(4, 8, max_norm=1.0))
        expected = table.weight.detach().clone()
        expected[:2] = expected[:2].renorm(2, 0, 1.0)
        start_engine(table, ds_config())(torch.tensor([rank()], device=device()))
        torch.testing.assert_close(whole_weights(table)["weight"], expected)

    run_ranks(job)


@slow_on_older_stacks
def test_ranks_that_write_different_values_to_one_element_are_told():
    def codebook(module, x):
        module.weight.data.copy_(x.mean(0))
        return x * module.weight.clone()

    with pytest.raises(RanksFailed, match=r"different values to the same elements of 3\.weight.*all_reduce"):
        check_program(training(lambda: mlp(Custom(codebook, weight=(8,)))))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_training_inside_gathered(accumulation):
    def program(start):
        engine, seen = start(mlp()), []
        with zero3_shim.gathered(engine.module):
            for step in range(4):
                engine.module[0].weight.data.mul_(0.9)
                engine.backward(squared_error(engine, step))
                engine.step()
                seen.append(engine.module[3].weight.data.clone())
        return [*seen, whole_weights(engine.module)]

    check_program(program, accumulation=accumulation)


def test_gathered_reaches_the_fp32_copy_when_deepspeed_schedules():
    def after(engine, step):
        with zero3_shim.gathered(engine.module[0]) as layer:
            layer.weight.data.mul_(0.5)

    check_program(training(mlp, after=after), sizes=[STREAMED], skip=["gathering"])


def test_swapping_weights_in_and_back_keeps_the_fp32_copy():
    def job():
        engine = start_engine(zero3_shim.patch(mlp()), ds_config(dtype=torch.bfloat16))
        engine.backward(engine(torch.ones(1, 8, dtype=torch.bfloat16, device=device())).sum())
        engine.step()
        master = engine.optimizer.fp32_partitioned_groups_flat[0]
        before, weight = master.clone(), engine.module[0].weight
        backup, weight.data = weight.data, torch.zeros(8, 8)
        assert not torch.equal(master, before)
        weight.data = backup
        assert torch.equal(master, before) and not torch.equal(before, before.bfloat16().float())

    run_ranks(job)


def test_a_write_through_numpy_is_refused():
    def job():
        weight = zero3_shim.patch(start_engine(mlp(), ds_config())).module[0].weight
        array = read_on_host({"weight": weight.detach()})["weight"].numpy()  # as on CPU ranks
        for write in (lambda: array.__setitem__(0, 1), lambda: array.__imul__(2)):
            with pytest.raises(RuntimeError, match=r"would be lost.*zero3_shim\.gathered"):
                write()
        copy = array.copy()
        copy[0] = 1
        assert type(array * 2) is np.ndarray and np.array_equal(array, weight.detach().cpu().numpy())

    run_ranks(job)


def test_numel_is_the_real_count():
    def loss_of(engine, step):
        params = list(engine.module.parameters())
        size = sum(param.numel() for param in params) + torch.numel(params[0]) + params[0].nbytes
        return squared_error(engine, step) + sum(param.square().sum() for param in params) / size

    check_program(training(mlp, loss_of), stage3_param_persistence_threshold=10)


@slow_on_older_stacks
def test_under_a_default_device():
    def program(start):
        with torch.device("cpu"):
            return training(mlp, after=lambda engine, step: engine.module.to(torch.float) and None)(start)

    check_program(program)


@needs(deepspeed=">=0.18")
def test_reads_are_exact_when_passes_use_rounded_weights():
    def job():
        torch.manual_seed(0)
        model = mlp()
        expected = whole_weights(model)
        config = ds_config() | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
        engine = start_engine(zero3_shim.patch(model), config)
        for read in (lambda: whole_weights(model), lambda: {k: v.cpu() + 0 for k, v in model.state_dict().items()}):
            evaluated(engine)
            with GatheredParameters(model[0].parameters(), modifier_rank=0):
                pass
            torch.testing.assert_close(read(), expected, rtol=0, atol=0)

    run_ranks(job)
