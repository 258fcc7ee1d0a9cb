"""The commands and the pipelines."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tnd
from tests.support.density import cells, survey

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch, fitted):
    monkeypatch.chdir(tmp_path)
    survey(700, missing=0.1).assign(id=[f"{i:04}" for i in range(700)]).to_csv("t.csv", sep=";", index=False)
    fitted().save("m.zarr")
    return tmp_path


def test_ingest_info_density_and_pmf(folder, cli):
    assert cli("ingest", "t.csv", "-o", "t.zarr", "--keep", "id")["categories"] == [3, 3, 2, 2]
    assert (cli("info", "t.zarr")["rows"], cli("info", "t.csv")["columns"][-1]) == (700, "id")
    fit = cli("density", "t.zarr", "-o", "d.zarr", "--model", "hmm", "--rank", 2, "--validation", "none")
    assert fit["loss"] == pytest.approx(cli("score", "d.zarr", "t.csv", "-o", "s.csv")["nll"])
    assert cli("info", "d.zarr") == fit
    np.save("x.npy", [[1, 2], [3, 9]])
    assert cli("pmf", "x.npy", "-o", "p.zarr", "--rank", 2)["loss"] < 1e-10


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_workers_write_the_rows_that_python_gives(output, folder, cli, fitted, small_parts, scheduler):
    def written(*command):
        cli(*command, "-o", output, "--overwrite", "--cluster", scheduler)
        return pd.read_csv(output, dtype={"id": str}) if output.endswith("csv") else pd.read_parquet(output)

    model, rows = fitted(), pd.read_csv("t.csv", sep=";", dtype={"id": str})
    pairs = [
        (written("score", "m.zarr", "t.csv", "--keep", "id"), model.score(rows, keep="id")),
        (written("score", "m.zarr", "t.csv"), model.score(rows).reset_index(names="row")),
        (written("impute", "m.zarr", "t.csv", "--keep", "id"), model.impute(rows, keep="id")),
        (
            written("sample", "m.zarr", "--rows", 900, "--given", "age=60+", "--seed", 3),
            model.sample(900, {"age": "60+"}, 3),
        ),
    ]
    for found, expected in pairs:
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    assert Path(output).is_dir() == output.endswith("parquet")


def test_a_fresh_seed_is_reported(folder, cli):
    seed = cli("sample", "m.zarr", "--rows", 50, "-o", "a.csv")["seed"]
    cli("sample", "m.zarr", "--rows", 50, "-o", "b.csv", "--seed", seed)
    assert Path("a.csv").read_text() == Path("b.csv").read_text()


def test_only_tnds_own_unchanged_rows_are_replaced(folder, cli, refused):
    before = Path("t.csv").read_text()
    assert "overlaps the input" in refused("impute", "m.zarr", "t.csv", "-o", "t.csv", "--overwrite")
    assert "never replaced" in refused("sample", "m.zarr", "--rows", 5, "-o", "t.csv", "--overwrite")
    assert "must end in" in refused("sample", "m.zarr", "--rows", 5, "-o", "s.xlsx")
    cli("score", "m.zarr", "t.csv", "-o", "s.csv")
    scores = Path("s.csv").read_text()
    survey(5).replace("60+", "new").assign(age="new").to_csv("new.csv", index=False)
    assert "column 'age'" in refused(
        "score", "m.zarr", "new.csv", "-o", "s.csv", "--unknown", "error", "--overwrite"
    )
    assert (Path("t.csv").read_text(), Path("s.csv").read_text()) == (before, scores)
    Path("s.csv").write_text(scores + "my notes\n")
    assert "never replaced" in refused("score", "m.zarr", "t.csv", "-o", "s.csv", "--overwrite")
    assert not list(folder.glob("*partial*"))


def test_a_decomposition_cannot_score(folder, refused):
    tnd.svd(np.eye(3), rank=1).save("svd.zarr")
    assert "needs a density model" in refused("score", "svd.zarr", "t.csv", "-o", "s.csv")


def test_formulas_are_written_as_text_and_read_back(folder, cli):
    rows = pd.DataFrame({"=a": ["=1+1", "@b", "-", "-2", "'=c", "+1"] * 5, "b": "x"})
    rows.to_parquet("f.parquet")
    cli("density", "f.parquet", "-o", "f.zarr", "--model", "hmm", "--rank", 1)
    cli("impute", "f.zarr", "f.parquet", "-o", "f.csv")
    assert pd.read_csv("f.csv")["'=a"][:6].tolist() == ["'=1+1", "'@b", "-", "-2", "''=c", "'+1"]
    assert cells(tnd.open_table("f.csv")) == rows.to_dict("list")


def test_the_example_pipeline(tmp_path):
    results = tnd.run(Path(shutil.copytree(ROOT / "pipelines", tmp_path / "pipelines")) / "density.yaml")
    assert results.summaries["scores"]["nll"] == pytest.approx(results["fit"].info.loss, abs=0.1)
    assert pd.read_parquet(tmp_path / "runs/density/filled.parquet").notna().all(axis=None)
    assert set(pd.read_parquet(tmp_path / "runs/density/older.parquet")["age"]) == {"60+"}


@pytest.mark.usefixtures("unoptimized")
def test_the_papers_comparison_is_drawn(tmp_path, monkeypatch):
    survey().to_csv(tmp_path / "survey.csv", index=False)
    options = ["--models", "hmm", "lps", "--ranks", "1", "3", "--starts", "1", "--matrices", "1"]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), str(tmp_path / "out"), *options])
    runpy.run_path(str(ROOT / "pipelines/paper_comparison.py"), run_name="__main__")
    for measure in ("nll", "kl"):
        by_rank = pd.read_csv(tmp_path / f"out/{measure}.csv").pivot(
            index="model", columns="rank", values=measure
        )
        assert (by_rank[3] < by_rank[1]).all()
        assert (tmp_path / f"out/{measure}.png").read_bytes().startswith(b"\x89PNG")


def test_the_frozen_sample_still_loads():
    model = tnd.load_model(ROOT / "storage/samples/v1/density.zarr")
    np.testing.assert_allclose(model.marginal(["colour", "size"]), [[0.1, 0.2], [0.3, 0.4]], atol=1e-6)


@pytest.mark.parametrize("count", [1, 10, 5000])
def test_the_least_likely_rows(count, folder, cli, fitted, small_parts):
    rows = pd.read_csv("t.csv", sep=";", dtype={"id": str}).set_index("id", drop=False)
    expected = fitted().score("t.csv", keep="id").compute().sort_values("log_prob", kind="stable")[:count]
    pd.testing.assert_frame_equal(fitted().score("t.csv", keep="id", lowest=count), expected)
    in_memory = fitted().score(rows, keep="id", lowest=count)
    assert in_memory.index.tolist() == in_memory["id"].tolist()
    np.testing.assert_allclose(in_memory["log_prob"], expected["log_prob"])
    printed = cli("score", "m.zarr", "t.csv", "-o", "low.csv", "--lowest", count)
    assert pd.read_csv("low.csv")["row"].tolist() == expected.index.tolist()
    assert printed["nll"] == pytest.approx(fitted().nll("t.csv"))


def test_dry_runs_check_and_write_nothing(folder, cli, refused):
    plan = cli("density", "t.csv", "-o", "d.zarr", "--exclude", "id", "--dry-run")
    assert (plan["columns"], plan["expected_passes"]) == (list(survey()), 2)
    assert "did you mean 'id'" in refused("density", "t.csv", "-o", "d.zarr", "--exclude", "idd", "--dry-run")
    tnd.ingest("t.csv", "t.zarr", keep="id")
    plan = cli("density", "t.zarr", "-o", "d.zarr", "--dry-run")
    assert (plan["rows"], plan["categories"], plan["expected_passes"]) == (700, 10, 1)
    np.save("x.npy", np.ones((300, 400)))
    assert cli("pmf", "x.npy", "-o", "d.zarr", "--dry-run")["kept"]
    assert "lower the rank" in refused(
        "pmf", "x.npy", "-o", "d.zarr", "--rank", 256, "--memory", "1GiB", "--dry-run"
    )
    assert not Path("d.zarr").exists()


def test_a_fit_that_its_default_limit_cuts_short_says_so(monkeypatch, fitted):
    monkeypatch.setattr("tnd.density.fit._WHOLE_BATCH_STEPS", 3)
    model = tnd.fit_density(survey(), model="hmm", rank=3, validation=None)
    assert "still falling after 3 steps" in model.summary()["warnings"][0]
    assert "warnings" not in fitted().summary()
