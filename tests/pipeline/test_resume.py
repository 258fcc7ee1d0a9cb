"""Running again does what has changed, and only that."""

import os
import shutil

import h5py
import numpy as np
import pytest
import zarr

import tnd
from tests.support.processes import assert_same_fit, write_yaml
from tnd.evaluation.measures import evaluate

STEPS = {
    "data": {"do": "open", "path": "x.zarr"},
    "fit": {"do": "cp", "input": "data", "rank": 2},
    "score": {"do": "evaluate", "model": "fit", "input": "data"},
    "other": {"do": "generate", "shape": [4, 5], "rank": 1},
}


def test_results_are_those_of_the_python_calls_also_when_they_are_found_done(pipeline, tmp_path):
    expected = tnd.cp(tmp_path / "x.zarr", rank=2)
    first, second = tnd.run(pipeline(STEPS)), tnd.run(pipeline(STEPS))
    assert (first.ran, second.ran) == (list(STEPS), [])
    assert first.summaries == second.summaries
    assert_same_fit(second["fit"], expected)
    assert second["score"]["relative_error"] == pytest.approx(expected.info.relative_error)
    assert second["data"].dims == ("time", "y", "x")


def test_a_changed_option_redoes_its_step_and_those_that_follow(pipeline):
    path = pipeline(STEPS)
    tnd.run(path)
    assert tnd.run(path, set={"fit.seed": 0}).ran == []  # the default, spelled out
    results = tnd.run(path, set={"fit.rank": 3})
    assert (results.ran, results["fit"].rank) == (["fit", "score"], 3)
    assert tnd.run(path, set={"fit.rank": 3}, overwrite=True).ran == list(STEPS)


def test_a_chunk_rewritten_in_place_counts_even_with_its_size_and_time_kept(pipeline, tmp_path):
    path, chunk = pipeline(STEPS), tmp_path / "x.zarr/x_/c/1/0/0"
    before, old = chunk.stat(), tnd.run(path)["score"]
    with chunk.open("r+b") as file:
        file.write(bytes(800))
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    results = tnd.run(path)
    assert results.ran == ["data", "fit", "score"]
    assert results["score"] != old


def test_a_change_during_the_run_is_an_error_that_the_next_run_mends(pipeline, tmp_path, monkeypatch):
    def change_data(*arguments):
        zarr.open_array(tmp_path / "x.zarr/x_")[0, 0, 0] = 50
        return evaluate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("tnd.evaluation.measures.evaluate", change_data)
        with pytest.raises(tnd.TndError, match="has changed since it was opened"):
            tnd.run(pipeline(STEPS))
    assert tnd.run(pipeline(STEPS)).ran == list(STEPS)


def test_a_change_behind_a_link_counts(pipeline, tmp_path):
    (tmp_path / "x.zarr/x_/c").rename(tmp_path / "chunks")
    (tmp_path / "x.zarr/x_/c").symlink_to(tmp_path / "chunks")
    tnd.run(path := pipeline(STEPS))
    zarr.open_array(tmp_path / "x.zarr/x_")[0, 0, 0] = 50
    assert "fit" in tnd.run(path).ran


@pytest.mark.parametrize("lost", ["fit.zarr", "fit.zarr/weights/c"])
def test_a_lost_or_damaged_result_is_made_again(pipeline, tmp_path, lost):
    tnd.run(path := pipeline(STEPS))
    shutil.rmtree(tmp_path / "out" / lost)
    assert tnd.run(path).ran == ["fit", "score"]


def test_a_parameter_in_the_output_keeps_each_nights_results(pipeline, tmp_path, cli):
    steps = {"fit": {"do": "cp", "input": "x.zarr", "rank": "${day}"}}
    path = pipeline(steps, params={"day": 1}, output="runs/${day}")
    cli("run", path)
    assert cli("run", path, "--set", "day=2")["fit"]["rank"] == 2
    assert [tnd.load_model(tmp_path / f"runs/{day}/fit.zarr").rank for day in (1, 2)] == [1, 2]


def test_what_the_pipeline_did_not_write_is_not_replaced(pipeline, tmp_path, refused):
    tnd.run(path := pipeline(STEPS))
    another = shutil.copy(path, tmp_path / "another.yaml")
    assert "fit.zarr exists" in refused("run", another, "--set", "fit.rank=3")
    (tmp_path / "out/fit.zarr/notes.txt").write_text("mine")
    assert "never replaced" in refused("run", path, "--overwrite")
    assert tnd.load_model(tmp_path / "out/fit.zarr").rank == 2


def test_init_names_a_step_or_a_path_beside_the_file(pipeline, tmp_path):
    fit = {"do": "cp", "input": "x.zarr", "rank": 2, "method": "als", "max_iter": 1}
    tnd.cp(tmp_path / "x.zarr", rank=2).save(tmp_path / "start.zarr")
    path = pipeline(
        {"a": {**fit, "init": "start.zarr"}, "b": {**fit, "init": "a"}, "svd": {**fit, "init": "svd"}}
    )
    results = tnd.run(path)
    assert_same_fit(results["b"], tnd.cp(tmp_path / "x.zarr", 2, method="als", max_iter=1, init=results["a"]))
    tnd.cp(tmp_path / "x.zarr", rank=2, seed=1).save(tmp_path / "start.zarr", overwrite=True)
    assert tnd.run(path).ran == ["a", "b"]


def test_a_dry_run_tells_plans_and_states_and_writes_nothing(pipeline, tmp_path, cli, monkeypatch):
    path = pipeline(STEPS)
    with monkeypatch.context() as patch:
        patch.delattr("tnd.engine.tensors.execution.execute")
        patch.delattr("tnd.engine.tensors.execution.load")
        report = cli("run", path, "--dry-run")
    assert {step["state"] for step in report.values()} == {"to do"}
    assert (report["fit"]["shape"], report["fit"]["expected_passes"]) == ([40, 6, 5], 1)
    assert not (tmp_path / "out").exists()
    tnd.run(path)
    report = cli("run", path, "--dry-run", "--set", "fit.rank=3")
    assert {name: step.get("why") for name, step in report.items()} == {
        "data": None,
        "fit": "its options changed",
        "score": "it follows a step that must run",
        "other": None,
    }


def test_a_finished_pipeline_starts_no_cluster(pipeline):
    tnd.run(path := pipeline(STEPS))
    assert tnd.run(path, cluster="local", workers=64, memory="1MiB").ran == []


@pytest.mark.parametrize("virtual", [False, True])
def test_a_change_behind_an_hdf5_link_counts(pipeline, virtual):
    def write(scale):
        with h5py.File("source.h5", "w") as file:
            file["v"] = scale * np.eye(4)

    write(1)
    with h5py.File("x.h5", "w") as file:
        if virtual:
            layout = h5py.VirtualLayout((4, 4), float)
            layout[:] = h5py.VirtualSource("source.h5", "v", (4, 4))
            file.create_virtual_dataset("v", layout)
        else:
            file["v"] = h5py.ExternalLink("source.h5", "v")
    steps = {
        "direct": {"do": "svd", "input": "x.h5", "variable": "v", "rank": 1},
        "data": {"do": "open", "path": "x.h5", "variable": "v"},
        "fit": {"do": "svd", "input": "data", "rank": 1},
    }
    assert [tnd.run(pipeline(steps)).ran for _ in range(2)] == [list(steps), []]
    write(3)
    results = tnd.run(pipeline(steps))
    assert [results.summaries[step]["norm"] for step in ("direct", "fit")] == pytest.approx([6, 6])
    assert tnd.run(pipeline(steps)).ran == []


def test_the_labels_beside_an_array_that_is_named_by_its_folder_count(pipeline, tmp_path):
    path = pipeline({"fit": {"do": "svd", "input": "x.zarr/x_", "rank": 1}})
    assert [tnd.run(path).ran for _ in range(2)] == [["fit"], []]
    zarr.open_array(tmp_path / "x.zarr/time")[0] = -5
    assert tnd.run(path)["fit"].u.time[0] == -5


def test_another_version_of_tnd_does_every_step_again(pipeline, monkeypatch):
    tnd.run(path := pipeline(STEPS))
    monkeypatch.setattr("tnd.pipeline.ledger.version", lambda name: "99.0")
    assert tnd.run(path, dry_run=True)["other"]["why"] == "another version of tnd made it"
    assert [tnd.run(path).ran for _ in range(2)] == [list(STEPS), []]


@pytest.mark.parametrize("swept", [False, True])
def test_pipelines_of_one_name_keep_apart_and_can_be_moved_with_their_output(tmp_path, swept):
    def written(folder, rank):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        step = {
            "do": "generate",
            "shape": [4, 5],
            **({"sweep": {"rank": [rank]}} if swept else {"rank": rank}),
        }
        return write_yaml(tmp_path / folder / "pipeline.yaml", output="../out", steps={"data": step})

    tnd.run(written("project/a", 1))
    with pytest.raises(tnd.InputError, match="choose another output"):
        tnd.run(written("project/b", 2))
    (tmp_path / "project").rename("moved")
    assert tnd.run(written("moved/a", 3)).ran
    assert tnd.run(written("moved/b", 2), overwrite=True).ran
