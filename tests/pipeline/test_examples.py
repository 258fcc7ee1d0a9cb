"""The shipped pipelines run, and scripts run as pipelines do."""

import pandas as pd
import pytest

import tnd
from tests.support.processes import ROOT, command


def example(name, tmp_path, **settings):
    return tnd.run(ROOT / "pipelines" / name, set={"output": str(tmp_path), **settings}, cluster="threads")


def test_compressing_meets_the_bound(tmp_path):
    results = example("compress.yaml", tmp_path, error=0.02)
    data, unpacked = results["data"].values, results["unpacked"].values
    assert 0.005 < (((data - unpacked) ** 2).sum() / (data**2).sum()) ** 0.5 <= 0.02


def test_the_sweep_finds_the_planted_rank(tmp_path):
    errors = example("rank-sweep.yaml", tmp_path)["fit"].set_index("rank")["relative_error"]
    assert errors[3] > 0.2 > 0.11 > errors[4] > 0.99 * errors[6]


def test_the_large_tensor_is_streamed(tmp_path):
    settings = {"output": str(tmp_path), "times": 128, "budget": "120MiB"}
    fit = tnd.run(ROOT / "pipelines/larger-than-memory.yaml", set=settings)["fit"]
    assert fit.info.passes > 1
    assert fit.info.relative_error == pytest.approx(0.0995, rel=0.03)


def test_the_density_example_draws_rows_that_meet_its_condition(tmp_path):
    example("density.yaml", tmp_path, **{"fit.epochs": 20})
    assert set(pd.read_parquet(tmp_path / "older.parquet")["age"]) == {"60+"}
    assert not pd.read_parquet(tmp_path / "filled.parquet").isna().any(axis=None)


def test_the_script_takes_parameters(tmp_path):
    example("script.py", tmp_path, error=0.2)
    assert tnd.load_model(tmp_path / "pca-0.2.zarr").info.relative_error <= 0.2
    with pytest.raises(tnd.InputError, match="did you mean 'error'"):
        example("script.py", tmp_path, eror=0.2)


def test_a_script_without_a_guard_gets_workers_and_runs_once(tmp_path):
    (tmp_path / "helper.py").write_text("WORD = 'answer'")
    (tmp_path / "s.py").write_text(
        "import distributed, helper\n"
        "def double(x): return 2 * x\n"
        "client = distributed.get_client()\n"
        "client.restart()\n"
        "print(helper.WORD, client.submit(double, 21).result())\n"
    )
    assert command("run", tmp_path / "s.py", "--cluster", "local", "--workers", 1) == "answer 42\n"


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("x = (", tnd.InputError, "cannot read the script"),
        ("\n1 / 0", tnd.TndError, "s.py, line 2: ZeroDivisionError"),
        ("raise SystemExit(3)", tnd.TndError, "exited with 3"),
        ("import tnd\ntnd.open_tensor('none')", tnd.InputError, "s.py, line 2: none does not exist"),
    ],
)
def test_a_failing_script_names_its_line(tmp_path, source, error, message):
    (tmp_path / "s.py").write_text(source)
    with pytest.raises(error, match=message):
        tnd.run(tmp_path / "s.py")
