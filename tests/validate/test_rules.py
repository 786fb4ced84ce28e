"""What each rule reports. test_rules_for_real.py holds the rules to what the libraries do."""

import runpy

import pytest
from checking import BAD, PLAIN, ROOT, findings, saved, verdicts
from examples import files_of, job_of

from zero3_shim.validate import check_live
from zero3_shim.validate.checker import Checker
from zero3_shim.validate.job import Release
from zero3_shim.validate.rules import RULES
from zero3_shim.validate.values import ABSENT, nest

Z = "zero_optimization"
CPU = {f"{Z}.offload_optimizer.device": "cpu"}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_examples(rule, tmp_path, monkeypatch):
    def check(example, name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        files = [saved(tmp_path / name, text, file).name for file, text in files_of(rule, example).items()]
        return Checker(job_of(example)).check(files[0])

    assert {finding.severity for finding in check(rule.failing, "failing") if finding.code == rule.code} == {
        rule.severity
    }
    assert [f for f in check(rule.passing, "passing") if f.code == rule.code or f.severity != "note"] == []


def test_rules_page_is_current():
    page = runpy.run_path(str(ROOT / "scripts/dev/schema/rules_page.py"))["page"]()
    assert (ROOT / "docs/rules.md").read_text() == page, "run python scripts/dev/schema/rules_page.py"


PLAINLY = "--frontend deepspeed"
REPORTED = {
    "auto-batch-plain.json": (PLAINLY, "error", "train_batch_size"),
    "auto-clipping-plain.json": (PLAINLY, "error", "gradient_clipping"),
    "auto-unfillable-key.json": ("", "error", f"{Z}.sub_group_size"),
    "batch-product.json": (f"{PLAINLY} --world-size 1", "error", "train_batch_size"),
    "bf16-with-loss-scale.json": (PLAINLY, "error", "bf16.loss_scale"),
    "clipping-missing.json": ("--arg max_grad_norm=0.3", "error", "gradient_clipping"),
    "cpuadam-without-offload.json": (f"{PLAINLY} --arg optim=DeepSpeedCPUAdam", "error", f"{Z}.offload_optimizer"),
    "fp16-and-bf16.json": (PLAINLY, "error", "fp16.enabled"),
    "hpz-with-offload.json": ("", "warning", f"{Z}.zero_hpz_partition_size"),
    "no-gather-on-save.json": ("--frontend accelerate", "warning", f"{Z}.stage3_gather_16bit_weights_on_model_save"),
    "nvme-buffer-too-small.json": ("", "warning", f"{Z}.offload_param.buffer_size"),
    "nvme-partial-ratio.json": (f"{PLAINLY} --deepspeed-version 0.12.6", "error", f"{Z}.offload_optimizer.ratio"),
    "offload-client-optimizer.json": (PLAINLY, "warning", "zero_force_ds_cpu_optimizer"),
    "offload-clip-device.json": ("--deepspeed-version 0.14.2", "error", f"{Z}.offload_optimizer.device"),
    "offload-device-auto.json": ("", "warning", f"{Z}.offload_optimizer.device"),
    "offload-fused-adam.json": (f"{PLAINLY} --arg optim=FusedAdam", "error", "zero_force_ds_cpu_optimizer"),
    "offload-swaps-optimizer.json": ("--frontend accelerate --arg optim=SGD", "error", f"{Z}.offload_optimizer.device"),
    "optimizer-overrides-args.json": ("--arg optim=adafactor", "warning", "optimizer"),
    "prefetch-auto-old-hf.json": ("--transformers-version 4.44", "error", f"{Z}.stage3_prefetch_bucket_size"),
    "prefetch-fraction.json": (PLAINLY, "error", f"{Z}.stage3_prefetch_bucket_size"),
    "quantized-weights-bf16.json": (f"{PLAINLY} --deepspeed-version 0.12.6", "warning", f"{Z}.zero_quantized_weights"),
    "quoted-booleans.json": ("", "error", "fp16.enabled"),
    "quoted-number.json": ("--arg gradient_accumulation_steps=4", "error", "gradient_accumulation_steps"),
    "stage-as-list.json": (PLAINLY, "error", f"{Z}.stage"),
    "top-level-typo.json": (PLAINLY, "warning", "gradient_cliping"),
    "trainer-lr-mismatch.json": ("--arg learning_rate=1e-4", "error", "optimizer.params.lr"),
    "truncated-json.json": (PLAINLY, "error", ""),
    "yaml-accumulation-mismatch.yaml": (
        "--arg gradient_accumulation_steps=2 --arg bf16=True",
        "error",
        "deepspeed_config.gradient_accumulation_steps",
    ),
    "yaml-file-plus-inline.yaml": ("--frontend accelerate", "error", "deepspeed_config.zero_stage"),
    "yaml-nvme-no-path.yaml": ("--frontend accelerate", "warning", "deepspeed_config.offload_optimizer_nvme_path"),
}


@pytest.mark.parametrize("name", REPORTED)
def test_mistakes_from_public_reports(name, monkeypatch):
    monkeypatch.chdir(BAD)
    options, severity, path = REPORTED[name]
    assert (severity, path) in [(found[0], found[2]) for found in verdicts(name, *options.split())]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({f"{Z}.offload_param.device": "cpu"}, ""),
        ({f"{Z}.stage": 1, **CPU}, ""),
        ({f"{Z}.stage": 2, **CPU}, "--deepspeed-version 0.14.2"),
        ({**CPU, "zero_force_ds_cpu_optimizer": False}, "--arg optim=adamw_torch"),
        ({f"{Z}.offload_optimizer.device": "none", f"{Z}.offload_param": None}, ""),
        ({f"{Z}.sub_group_size": 1e9}, ""),
        ({"gradient_accumulation_steps": ABSENT}, "--arg gradient_accumulation_steps=4"),
        ({}, "--arg bf16=true"),
        ({f"{Z}.zero_hpz_partition_size": 8}, "--world-size 2"),
        (CPU, "--deepspeed-version 0.14.0"),
        (CPU, "--deepspeed-version 0.14.3"),
        (CPU, "--deepspeed-version 0.14.2 --arg max_grad_norm=0"),
        ({**CPU, "gradient_clipping": 0}, "--deepspeed-version 0.14.2+cu121"),
        ({f"{Z}.stage3_prefetch_bucket_size": 943718.4}, "--deepspeed-version 0.14.5"),
        ({"amp": {"enabled": "auto", "opt_level": "auto"}}, "--deepspeed-version 0.14.5 --transformers-version 4.44"),
        ({"_comment": "mine", "steps_per_print": "auto"}, ""),
        ({**PLAIN, "train_batch_size": 8, "sequence_parallel_size": 2}, f"{PLAINLY} --world-size 16"),
        ({**PLAIN, "optimizer.type": "Adam", "optimizer.params.adam_w_mode": False}, PLAINLY),
        ({**PLAIN, "scheduler": {"type": "StepLR", "params": {"step_size": 5}}}, PLAINLY),
        ({"bf16.enabled": True}, "--arg bf16=false --arg bf16_full_eval=true"),
    ],
)
def test_what_is_no_mistake(settings, options, tmp_path):
    assert verdicts(saved(tmp_path, settings), *options.split()) == []


@pytest.mark.parametrize(
    ("settings", "severity", "advice"),
    [
        ({"gradient_cliping": 1}, "warning", '"gradient_clipping"'),
        ({f"{Z}.offload_optimizer": {"device": "cpu", "pin_memroy": True}}, "error", '"pin_memory"'),
        ({"offload_optimizer": {"device": "cpu"}}, "warning", f"Move it to {Z}."),
        ({"ofload_param": {"device": "cpu"}}, "warning", f'"offload_param", in {Z}'),
        ({f"{Z}.train_batch_size": 8}, "error", "the top level"),
        ({"checkpoint.parallel_write.pipline_stage": True}, "warning", '"pipeline_stage"'),
        ({"aio.thread_count": 2}, "warning", '"intra_op_parallelism"'),
        ({"max_grad_norm": 1}, "warning", "gradient_clipping"),
        ({f"{Z}.mics_shard_size": 2}, "error", "before 0.19.7"),
    ],
)
def test_stray_keys_get_advice(settings, severity, advice, tmp_path):
    [finding] = findings(saved(tmp_path, settings))
    assert finding["severity"] == severity
    assert advice in finding["fix"]


def test_a_newer_deepspeed_may_have_new_keys(tmp_path):
    file = saved(tmp_path, {f"{Z}.brand_new": 1, f"{Z}.offload_param.device": "cxl", "amp.enabled": False})
    found = {finding["code"]: finding["severity"] for finding in findings(file, "--deepspeed-version", "0.99.0")}
    assert found == {
        "unknown-release": "note",
        "unknown-key": "warning",
        "invalid-value": "warning",
        "removed-key": "error",
    }


def test_a_yaml_gives_its_json_the_world_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1})
    launch = "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"
    saved(tmp_path, launch, "launch.yaml")
    [finding] = findings("launch.yaml", "--frontend", "accelerate")
    assert (finding["file"], finding["code"], finding["severity"]) == ("ds.json", "batch-size-product", "error")
    assert findings("launch.yaml", "--frontend", "accelerate", "--world-size", "4") == []


def test_advice_for_a_yaml_uses_its_keys(tmp_path):
    [finding] = findings(saved(tmp_path, "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}", "a.yaml"))
    assert finding["fix"] == "Write zero3_save_16bit_model: true."


@pytest.mark.parametrize(("release", "codes"), [("0.14.2", ["offload-clipping-crash"]), ("0.14.3", [])])
def test_live_check_says_what_the_command_says(release, codes, tmp_path, monkeypatch):
    monkeypatch.setattr("zero3_shim.validate.installed", lambda library: Release.parse(release))
    settings = {f"{Z}.stage": 3, **CPU, "gradient_clipping": 1.0}
    live = check_live(nest(settings))
    printed = [f for f in findings(saved(tmp_path, settings), "--deepspeed-version", release) if f["code"] in codes]
    assert [(f.code, f.message, f.fix) for f in live] == [(f["code"], f["message"], f["fix"]) for f in printed]
    assert [finding.code for finding in live] == codes
    assert all("0.14.3" in finding.fix for finding in live)
