"""The file format: whatever is wrong is named before any work."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import tnd
from tnd.options.yaml_file import parse_yaml
from tnd.pipeline.runner import load

FIT = "{do: cp, input: x.zarr, rank: 2}"


def read(text, settings=()):
    return load(Path("/folder/p.yaml"), text.encode(), settings, {})


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("{do: tuker, input: x.zarr}", "unknown operation 'tuker'; did you mean 'tucker'?"),
        ("{do: cp, input: x.zarr, rnak: 2}", "unknown option 'rnak'; did you mean 'rank'?"),
        ("{do: cp, inptu: x.zarr, rank: 2}", "did you mean 'input'?"),
        ("{do: cp, input: x.zarr, swep: {rank: [2]}}", "did you mean 'sweep'?"),
        ("{do: cp, rank: 2}", "cp needs 'input'"),
        ("{do: cp, input: y.zarr, rank: 2}", "y.zarr does not exist"),
        ("{do: reconstruct, model: frist}", "did you mean 'first'?"),
        ("{do: cp, input: x.zarr, rank: 2, init: frist}", "did you mean 'first'?"),
        ("{do: cp, input: first, rank: 2}", "input must be a tensor, but the step 'first' gives a model"),
        ("{do: reconstruct, model: x.zarr}", "is not a model saved by tnd"),
        ("{do: cp, input: x.zarr, rank: 2, variable: sst}", "unknown variable 'sst'"),
        ("{do: svd, input: x.zarr, rank: 2, rows: tiem}", "did you mean 'time'?"),
        ("{do: cp, input: x.zarr, sweep: {rank: [2, 0]}}", "rank cannot be 0"),
        ("{do: cp, input: x.zarr, sweep: {rank: 2}}", "sweep must map options to lists"),
        ("{do: cp, input: x.zarr, sweep: {rank: [2, 2]}}", "has rank=2 twice"),
        ("{do: cp, input: x.zarr, rank: 2, sweep: {rank: [3]}}", "both given and swept"),
        ('{do: cp, input: x.zarr, rank: "${rank}"}', "unknown parameter 'rank'"),
        ("{do: select, input: x.zarr, where: {time: 99}}", "which run from 0 to 39"),
        ("[cp]", "say what it does"),
    ],
)
def test_a_fault_in_a_later_step_is_named_before_the_first_runs(pipeline, refused, second, message):
    path = pipeline({})
    path.write_text(f"output: out\nsteps:\n  first: {FIT}\n  second: {second}\n")
    line = refused("run", path)
    assert "step 'second'" in line
    assert message in line
    assert not (path.parent / "out/first.zarr").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a mapping"),
        (f"stesp: {{a: {FIT}}}", "did you mean 'steps'?"),
        (f"steps:\n  a: {FIT}\n  a: {FIT}", "'a' appears twice"),
        (f"steps: {{a: {FIT}, A: {FIT}}}", "differ only in case"),
        (f"steps: {{../a: {FIT}}}", "becomes a file name"),
        ("steps: {a: {do: ingest, input: b}, b: {do: ingest, input: a}}", "need each other: a -> b -> a"),
        (f"cluster: locl\nsteps: {{a: {FIT}}}", "did you mean 'local'?"),
        (f"output: x.zarr/out\nsteps: {{a: {FIT}}}", "lies in the input"),
        (f"output: s3://me:secret@bucket/out\nsteps: {{a: {FIT}}}", "cannot hold a password"),
        (f"params: {{year: }}\nsteps: {{a: {FIT}}}", "--set year=VALUE"),
        ("steps:\n  a: {do: cp, rank: ${r}}", "put quotes around"),
        ("steps: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("steps: &loop [*loop]", "contains itself"),
    ],
)
def test_a_bad_file_is_refused(pipeline, refused, text, message):
    path = pipeline({})
    path.write_text(text)
    line = refused("run", path)
    assert message in line
    assert "secret" not in line


def test_plain_words_stay_text():
    text = "[12:00:00, 010, no, 2020-01-31, 1_000, 1e-3, 7, -2.50, true, null]"
    expected = ["12:00:00", "010", "no", "2020-01-31", "1_000", 0.001, 7, -2.5, True, None]
    assert parse_yaml(text, "it") == expected


def test_parameters_keep_their_type_and_their_spelling():
    text = """
    params: {version: 1.10, month: 01, ranks: [2, 3], name: "v${version}"}
    output: runs/${name}-${month}-$${kept}
    steps: {fit: {do: cp, input: x, sweep: {rank: "${ranks}"}}}
    """
    assert read(text).output == Path("/folder/runs/v1.10-01-${kept}")
    changed = read(text, ["version=2.50", "month=a: #b", "ranks=4,5"])
    assert changed.output == Path("/folder/runs/v2.50-a: #b-${kept}")
    assert [task.values["rank"] for task in changed.tasks] == [4, 5]


def test_setting_an_option_changes_only_its_step():
    text = "steps:\n  a: &fit {do: cp, input: x, sweep: {rank: [2, 3]}}\n  b: *fit\n  c: {<<: *fit, seed: 1}"
    names = [task.name for task in read(text, ["a.rank=8", "c.sweep.rank=[9]"]).tasks]
    assert names == ["a", "b/rank=2", "b/rank=3", "c/rank=9"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [("yaer=1", "did you mean 'year'"), ("fti.rank=1", "unknown step 'fti'"), ("year", "NAME=VALUE")],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(tnd.InputError, match=message):
        read(f"params: {{year: 1}}\nsteps: {{fit: {FIT}}}", [setting])


def test_steps_wait_for_what_they_need():
    text = """steps:
      c: {do: cp, input: a, rank: 2, init: b}
      b: {do: cp, input: a, rank: 2}
      a: {do: open, path: a}
    """
    assert list(read(text).steps) == ["a", "b", "c"]


WORDS = st.sampled_from(
    ["do", "cp", "open", "input", "path", "rank", "sweep", "init", "a", "b", "${a}", "${"]
)
VALUES = st.recursive(
    WORDS | st.integers(-1, 3) | st.none() | st.booleans() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.integers(0, 1), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(
    st.dictionaries(WORDS, VALUES, max_size=2),
    st.dictionaries(st.sampled_from(["params", "output", "cluster", "steps"]), VALUES, max_size=1),
)
def test_any_document_is_read_or_refused(fields, keys):
    document = {"steps": {"a": {"do": "cp", "input": "x", "rank": 2, **fields}}, **keys}
    try:
        assert read(yaml.safe_dump(document, sort_keys=False)).tasks
    except tnd.InputError as error:
        assert str(error)  # noqa: PT017


@given(st.lists(st.text(min_size=1), min_size=2, max_size=5, unique=True))
def test_swept_texts_get_distinct_and_safe_file_names(texts):
    sweep = {"variable": [text.replace("$", "$ ") for text in texts]}
    step = {"do": "cp", "input": "x", "rank": 2, "sweep": sweep}
    outputs = [task.output for task in read(json.dumps({"steps": {"a": step}})).tasks]
    assert {output.parent for output in outputs} == {Path("/folder/runs/p/a")}
    assert len({output.name.lower() for output in outputs}) == len(texts)


@pytest.mark.parametrize(("cluster", "memory"), [("threads", "1GiB"), ("local", "1GiB"), ("slurm", None)])
def test_the_files_memory_still_bounds_a_run_on_this_machine(cluster, memory):
    text = f"cluster: local\nworkers: 2\nmemory: 1GiB\nsteps: {{a: {FIT}}}"
    chosen = load(Path("/folder/p.yaml"), text.encode(), (), {"cluster": cluster, "memory": None}).cluster
    assert (chosen.cluster, chosen.workers, chosen.memory) == (cluster, None, memory)
