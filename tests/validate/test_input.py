"""Files as people save them, and files that are no config at all."""

import json

import hjson
import pytest
from checking import BAD, PLAIN, ROOT, config_text, findings, saved, validate, verdicts
from hypothesis import given, settings
from hypothesis import strategies as st

from zero3_shim.validate.files import parse
from zero3_shim.validate.job import CURRENT, FRONTENDS
from zero3_shim.validate.rules import RULES
from zero3_shim.validate.rules.accelerate import BLOCK_KEYS, TOP_LEVEL_KEYS
from zero3_shim.validate.schema import schema_of
from zero3_shim.validate.values import ABSENT, nest

TYPO = ("warning", "unknown-key", "gradient_cliping")
TEXT = config_text({**PLAIN, "gradient_cliping": 1})
HJSON_ONLY = {
    "bom": "\ufeff" + TEXT,
    "line comment": TEXT.replace("3,", "3, // ZeRO-3"),
    "hash comment": "# mine\n" + TEXT,
    "block comment": TEXT.replace("3,", "/* was\n2 */ 3,"),
    "trailing comma": TEXT.replace("true", "true,"),
    "missing comma": TEXT.replace("3,", "3"),
    "bare key": TEXT.replace('"stage"', "stage"),
    "single quotes": TEXT.replace('"', "'"),
    "no braces": TEXT.strip()[1:-1],
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=250)


@pytest.mark.parametrize("text", [TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), TEXT.replace("  ", "\t")])
def test_line_ends_and_tabs_change_nothing(text, tmp_path):
    [finding] = findings(saved(tmp_path, text), "--frontend", "deepspeed")
    assert (finding["code"], finding["line"]) == ("unknown-key", 15)


@pytest.mark.parametrize("text", HJSON_ONLY.values(), ids=HJSON_ONLY)
def test_hjson_is_right_for_deepspeed_and_wrong_for_the_trainer(text, tmp_path):
    assert hjson.loads(text) == json.loads(TEXT)
    with pytest.raises(json.JSONDecodeError):
        json.loads(text)
    file = saved(tmp_path, text)
    assert verdicts(file, "--frontend", "deepspeed") == [TYPO]
    assert {found[:2] for found in verdicts(file)} == {("error", "not-strict-json"), TYPO[:2]}


@pytest.mark.parametrize(
    ("old", "new", "severity"),
    [
        ("true", "True", "warning"),  # pydantic converts "True"
        ("true", "True,", "error"),  # but not "True,"
        ("true\n  }", "True }", "error"),
        ('"gradient_clipping"', '"prescale_gradients": False,\n"gradient_clipping"', "error"),
        ("1.0,", "Infinity,", "error"),
    ],
)
def test_python_literals_under_deepspeed(old, new, severity, tmp_path):
    found = verdicts(saved(tmp_path, TEXT.replace(old, new)), "--frontend", "deepspeed")
    assert [verdict[:2] for verdict in found] == [(severity, "hjson-misreads"), TYPO[:2]]


def test_the_last_of_two_keys_is_the_one_checked(tmp_path):
    file = saved(
        tmp_path, config_text().replace('"gradient_clipping"', '"zero_optimization": {},\n"gradient_clipping"')
    )
    assert [found[:2] for found in verdicts(file)] == [("warning", "duplicate-key"), ("warning", "stage-unset")]


@pytest.mark.parametrize("name", ["ds.json", "accelerate.yaml"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no settings"),
        (b"\xef\xbb\xbf \r\n", "no settings"),
        (bytes(range(256)), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode("utf-16-le"), "not UTF-8"),
        (b"[1, 2]", "holds [1, 2]"),
        (b"null", "holds null"),
        (TEXT.encode()[:60], "so the run stops"),
    ],
)
def test_files_that_hold_no_config(name, content, cause, tmp_path):
    [finding] = findings(saved(tmp_path, content, name))
    assert (finding["severity"], finding["code"]) == ("error", "unreadable-file")
    assert cause in finding["message"]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("ds.json", " " * 2**20 + "{}", "larger than 1 MiB"),
        ("ds.json", '{"a":' * 100_000, "32 levels"),
        ("ds.yaml", "a: " + "[" * 100_000, "32 levels"),
        ("ds.yaml", "a: &loop [*loop]", "32 levels"),
        ("ds.yaml", LAUGHS, "10,000"),
        ("ds.json", '{"a": [' + "1," * 20_000 + "1]}", "10,000"),
    ],
    ids=["size", "depth", "yaml depth", "yaml loop", "yaml aliases", "items"],
)
def test_limits(name, content, cause, tmp_path):
    result = validate(saved(tmp_path, content, name))
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_a_folder_is_refused(tmp_path):
    assert validate(tmp_path) == (2, "", f"zero3-shim: error: {tmp_path}: Is a directory\n")


WORDS = [
    "auto",
    "cpu",
    "nvme",
    "3",
    "true",
    "AdamW",
    "Muon",
    "WarmupLR",
    "WarmupDecayLR",
    "DEEPSPEED",
    "ds.json",
    "1e999",
]
SCALARS = st.none() | st.booleans() | st.sampled_from([*WORDS, 0, 1, 2, 3, 0.5, 10**400]) | st.integers() | st.floats()
NAMES = st.sampled_from(["device", "enabled", "stage", "type", "params", "lr", ""]) | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)
EXAMPLES = [rule.failing for rule in RULES.values() if rule.subject == "config"]
PATHS = sorted(
    {".".join(path) for path in schema_of(CURRENT["deepspeed"]).keys} | {p for e in EXAMPLES for p in e.settings}
)
OPTIONS = st.tuples(
    st.sampled_from(FRONTENDS).map("--frontend={}".format),
    st.sampled_from(["0.8.0", "0.9.3", "0.14.2", "0.18.2", "0.20.4", "1.0"]).map("--deepspeed-version={}".format),
    st.sampled_from(["--format=text", "--format=github", "--format=json", "--fix", "--diff"]),
    st.sampled_from(["--world-size=3", "--arg=optim=sgd", "--arg=adam_beta1=0.5", "--arg=bf16=1", "--strict"]),
)


def overwrite(values, path, value):
    *parents, last = path.split(".")
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    values[last] = value


def answers(file, options):
    result = validate(file, *options)
    assert result.status in (0, 1, 2)
    assert result.out or result.err or "--format=github" in options


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@seeded
@given(st.sampled_from(EXAMPLES), OPTIONS, st.data())
def test_any_value_in_any_position(folder, example, options, data):
    values = json.loads(config_text({path: value for path, value in example.settings.items() if value is not ABSENT}))
    nearby = [path for path in PATHS if any(path.startswith(own.rpartition(".")[0] or own) for own in example.settings)]
    for path, value in data.draw(
        st.dictionaries(st.sampled_from(nearby or PATHS) | st.sampled_from(PATHS), VALUES, max_size=4)
    ).items():
        overwrite(values, path, value)
    answers(saved(folder, json.dumps(values)), options)


@seeded
@given(
    st.dictionaries(
        st.sampled_from([*TOP_LEVEL_KEYS, *(f"deepspeed_config.{key}" for key in BLOCK_KEYS)]), VALUES, max_size=5
    ),
    OPTIONS,
)
def test_any_value_in_any_position_of_a_launch_config(folder, changes, options):
    values = nest({"distributed_type": "DEEPSPEED", "deepspeed_config.zero_stage": 3})
    for path, value in changes.items():
        overwrite(values, path, value)
    answers(saved(folder, json.dumps(values), "launch.yaml"), options)


SAMPLES = [BAD / "nvme-partial-ratio.json", BAD / "yaml-file-plus-inline.yaml", ROOT / "configs/accelerate.yaml"]
DAMAGE = st.binary(max_size=3) | st.sampled_from(
    [
        piece.encode()
        for piece in (*"{}[]:,\"'\\#&*!?|>-\t\n", "//", "/*", "'''", "True", "<<: ", "!!int ", "2024-13-45")
    ]
)


@seeded
@given(
    st.sampled_from(SAMPLES), st.lists(st.tuples(st.integers(0, 450), st.integers(0, 9), DAMAGE), max_size=3), OPTIONS
)
def test_damaged_files(folder, sample, damage, options):
    content = sample.read_bytes()
    for at, length, piece in damage:
        content = content[:at] + piece + content[at + length :]
    answers(saved(folder, content, sample.name), options)


def test_a_file_cut_anywhere_is_an_error():
    text = config_text(PLAIN).rstrip()
    assert all(parse("ds.json", text[:length]).fault for length in range(len(text)))


@seeded
@given(st.dictionaries(NAMES, VALUES), st.sampled_from([None, 2, "\t"]), st.booleans())
def test_the_reader_agrees_with_json(values, indent, ascii_only):
    text = json.dumps(values, indent=indent, ensure_ascii=ascii_only)
    document = parse("ds.json", text)
    assert (json.dumps(document.values), document.quirks, document.fault) == (json.dumps(values), [], None)
    for key, value in values.items():
        start, end = document.entries[(key,)].value
        assert json.dumps(json.loads(text[start:end])) == json.dumps(value)
