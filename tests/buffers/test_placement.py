"""Non-parameter tensors reach the compute device, however a model makes and holds them."""

import copy
import logging
import pickle

import numpy as np
import pytest
import torch
from harness import (
    FRONT_ENDS,
    VOCABULARY,
    check_training,
    device,
    ds_config,
    lora,
    needs,
    partitioned,
    slow_on_older_stacks,
    start_engine,
    text_batches,
    tiny_lm,
)
from torch import nn

import zero3_shim
from zero3_shim.buffers import placement, roaming
from zero3_shim.rehearse.ranks import RanksFailed, run_ranks

pytestmark = pytest.mark.stacks
WIDTH = 8


def table(length):
    return torch.from_numpy(np.sin(np.arange(length * WIDTH, dtype=np.float32))).view(length, WIDTH)


class Buffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(WIDTH), persistent=False)
        self.register_buffer("positions", torch.LongTensor(list(range(32))))

    def forward(self, x):
        return x * self.window + self.positions[: x.shape[1], None] / 8


class Attribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = table(32)

    def forward(self, x):
        return x + self.table[torch.arange(x.shape[1], device=x.device)]


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.held = {"pair": (torch.linspace(0, 1, WIDTH), [table(1)]), "name": "slopes"}

    def forward(self, x):
        return x * self.held["pair"][0] + self.held["pair"][1][0]


class RebuiltBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rebuild(4)

    def rebuild(self, length):
        self.register_buffer("cos", table(length), persistent=False)

    def forward(self, x):
        if x.shape[1] > len(self.cos):
            self.rebuild(x.shape[1])
        return x * self.cos[: x.shape[1]]


class RebuiltFromAttribute(nn.Module):
    """Its CPU arithmetic must survive the move of `frequencies`."""

    def __init__(self):
        super().__init__()
        self.frequencies, self.cache = torch.linspace(0.1, 1, WIDTH), None

    def forward(self, x):
        if self.cache is None or x.shape[1] > len(self.cache[0]):
            angles = torch.outer(torch.arange(x.shape[1]).float(), self.frequencies.float())
            self.cache = (angles.cos(), angles.sin() * self.frequencies.numpy()[0])
        return x * self.cache[0][: x.shape[1]] + self.cache[1][: x.shape[1]]


class CacheByLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.masks = {}

    def forward(self, x):
        if x.shape[1] not in self.masks:
            self.masks[x.shape[1]] = table(x.shape[1]) > 0
        return x.masked_fill(self.masks[x.shape[1]], 0)


KINDS = [Buffer, Attribute, Containers, RebuiltBuffer, RebuiltFromAttribute, CacheByLength]


class Net(nn.Module):
    def __init__(self, *kinds):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.middle = nn.Sequential(*(kind() for kind in kinds))

    def forward(self, input_ids, labels):
        logits = self.head(self.middle(self.embed(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def growing_batches():
    return [text_batches(1, length=length)[0] for length in (4, 9, 6, 12)]


@pytest.mark.parametrize("kind", KINDS)
@slow_on_older_stacks
def test_each_kind_fails_without_the_fix(kind):
    with pytest.raises(RanksFailed, match="same device"):
        check_training(lambda: Net(kind), batches=growing_batches(), skip=["placement"])


@pytest.mark.parametrize("zero_init", [True, False])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_all_kinds_train(front_end, zero_init):
    config = ds_config("param,optimizer")
    check_training(lambda: Net(*KINDS), config, growing_batches(), zero_init=zero_init, front_end=front_end)


def test_patched_before_peft():
    def wrap(model):
        return lora(zero3_shim.patch(model), target_modules=["head"])

    check_training(lambda: Net(*KINDS), batches=growing_batches(), wrap=wrap, patch=False)


@needs(deepspeed="==0.9.3")
def test_the_reported_rotary_cache_crash():
    def build():
        experts = {"num_experts": 4, "num_experts_per_tok": 2}
        return tiny_lm("qwen2_moe", moe_intermediate_size=8, shared_expert_intermediate_size=8, **experts)

    with pytest.raises(RanksFailed, match=r"(?s)cos\[position_ids\].*same device"):
        check_training(build, patch=False, front_end="trainer")
    check_training(build, front_end="trainer")


@needs(deepspeed=">=0.14.1,<0.14.3")
def test_the_reported_clipping_crash_is_stopped_before_the_first_step():
    config = ds_config("param,optimizer", clipping=1.0)
    with pytest.raises(RanksFailed, match=r"(?s)unscale_and_clip_grads.*same device"):
        check_training(tiny_lm, config, skip=["config_check"])
    with pytest.raises(RanksFailed, match=r"(?s)initialize.*zero3_shim: .*0\.14\.3"):
        check_training(tiny_lm, config)


def test_what_belongs_on_the_cpu_stays_there():
    class Keeper(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.state, self.cpu_totals, self.seen = torch.get_rng_state(), torch.from_numpy(np.zeros(2, "f")), []

        def forward(self, x):
            torch.set_rng_state(self.state)
            self.cpu_totals += x.cpu()
            self.seen.append(x.cpu())
            self.last = x.cpu()
            return super().forward(x)

    def job():
        model = zero3_shim.patch(partitioned(Keeper, ds_config()))
        start_engine(model, ds_config())(torch.ones(2, device=device()))
        assert model.cpu_totals.tolist() == [1, 1]
        return {t.device.type for t in (model.state, model.cpu_totals, model.seen[0], model.last)}

    assert run_ranks(job) == [{"cpu"}] * 2


@pytest.mark.parametrize("use", [lambda bank: bank.mean(), lambda bank: bank[:2]], ids=["a number", "a small part"])
def test_a_large_table_stays_on_the_cpu_when_little_of_it_is_used(use):
    class Bank(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.bank = torch.from_numpy(np.ones(100, "f"))

        def forward(self, x):
            return super().forward(x * use(self.bank))

    def job():
        placement.LARGE = roaming.LARGE = 100
        model = zero3_shim.patch(partitioned(Bank, ds_config()))
        start_engine(model, ds_config())(torch.ones(2, device=device()))
        return model.bank.device.type

    assert run_ranks(job) == ["cpu"] * 2


def test_under_ddp_each_rank_keeps_its_attributes():
    def job():
        model = nn.Linear(2, 2).to(device())
        model.seen = torch.tensor([torch.distributed.get_rank()], device=device())
        nn.parallel.DistributedDataParallel(zero3_shim.patch(model))(torch.ones(2, device=device()))
        return model.seen.item()

    assert run_ranks(job) == [0, 1]


def test_a_rebuilt_cache_moves_once():
    def job():
        model = zero3_shim.patch(partitioned(lambda: Net(*KINDS), ds_config()))
        ids = torch.ones(1, 9, dtype=torch.long, device=device())
        start_engine(model, ds_config())(ids, ids)
        *_, buffer, attribute, by_length = model.middle
        return {tensor.device for tensor in (buffer.cos, *attribute.cache, by_length.masks[9])} == {device()}

    assert run_ranks(job) == [True, True]


def test_on_one_device_a_model_keeps_its_behaviour():
    model, ids = Net(*KINDS), torch.ones(1, 9, dtype=torch.long)
    keys, loss = list(model.state_dict()), copy.deepcopy(model)(ids, ids)["loss"]
    assert zero3_shim.patch(zero3_shim.patch(model)) is model
    assert [entry.target for entry in zero3_shim.report(model)] == ["middle.1.table", "middle.4.frequencies"]
    assert list(model.state_dict()) == keys
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(ids, ids)["loss"] == loss
    assert model.to(device()).half().middle[1].table.device == device()
    assert torch.equal(model.middle[1].table.cpu(), table(32))
    model.middle[1].table = "anything, as before"


def test_with_nothing_to_fix_nothing_changes(caplog):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    before = pickle.dumps([{name: repr(value) for name, value in vars(module).items()} for module in model.modules()])
    with caplog.at_level(logging.INFO, "zero3_shim"):
        zero3_shim.patch(zero3_shim.patch(model))
    assert before == pickle.dumps([{name: repr(value) for name, value in vars(m).items()} for m in model.modules()])
    assert str(zero3_shim.report(model)) == "nothing to fix"
    assert caplog.messages == ["zero3_shim: patched Sequential: nothing to fix so far"]


def test_the_report_shows_what_was_skipped():
    assert "middle.*.table (x2)  registered" in str(zero3_shim.report(zero3_shim.patch(Net(Attribute, Attribute))))
    model = zero3_shim.patch(Net(Attribute, Attribute), skip="placement")
    assert "placement  (model)  skipped: " in str(zero3_shim.report(model))
    assert not list(model.buffers())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: zero3_shim.patch("gpt2"), TypeError, "a torch.nn.Module, not str"),
        (lambda: zero3_shim.patch(nn.ReLU(), skip=["placment"]), ValueError, "Did you mean 'placement'"),
        (lambda: zero3_shim.patch(nn.ReLU(), skip=True), TypeError, "names of fixes"),
        (lambda: zero3_shim.report(nn.ReLU()), ValueError, "has not been patched"),
    ],
)
def test_a_wrong_argument_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
