import json
import logging
import os
import re
import subprocess
import sys

import numpy as np
import psutil
import pytest

import tnd
from tests.support.oracles import planted
from tests.support.processes import ROOT
from tests.support.stores import budget, counted, stored
from tnd.api.catalog import OPERATIONS
from tnd.cli import main
from tnd.cli.commands import STEPS_ONLY
from tnd.cluster.connect import connect
from tnd.engine import progress
from tnd.options.cluster import ClusterOptions


@pytest.fixture(autouse=True)
def _small_tensor(tmp_path):
    np.save(tmp_path / "x.npy", planted((12, 10, 8), 3, 0.1))


def test_from_generating_to_reconstructing(cli):
    made = cli(
        "generate", "--shape", "40,30,20", "--dims", "t,y,x", "--rank", 3, "--noise", 0.1, "-o", "g.zarr"
    )
    assert made == cli("info", "g.zarr")
    assert made["dims"] == {"t": 40, "y": 30, "x": 20}
    fitted = cli("cp", "g.zarr", "--rank", 3, "-o", "m.zarr")
    assert fitted == cli("info", "m.zarr")
    assert fitted["relative_error"] == pytest.approx(0.1, rel=0.03)
    measures = cli("evaluate", "m.zarr", "g.zarr", "--along", "t", "-o", "score.json")
    assert measures["relative_error"] == pytest.approx(fitted["relative_error"], rel=1e-5)
    assert len(measures["rms_error_along"]) == 40
    with open("score.json") as file:  # noqa: PTH123
        assert json.load(file)["rms_error"] == measures["rms_error"]
    cli("reconstruct", "m.zarr", "-o", "r.zarr", "--chunks", "t=7")
    np.testing.assert_allclose(tnd.open_tensor("r.zarr"), tnd.load_model("m.zarr").reconstruct(), atol=1e-5)


def test_synthetic_values_do_not_depend_on_how_they_are_read():
    x = tnd.generate(shape=(100, 90, 80), rank=2, noise=1)
    np.testing.assert_allclose(x[60:70, 3].values, x.values[60:70, 3], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("svd --rank 2 --center --rows dim_0,dim_2", {"rank": 2, "center": True, "rows": [0, 2]}),
        ("svd --rank 2 --center dim_1", {"rank": 2, "center": "dim_1"}),
        ("tucker --rank dim_0=2,dim_2=1", {"rank": {"dim_0": 2, "dim_2": 1}}),
        ("tucker --rank 2,1 --dims 2,0", {"rank": {"dim_0": 1, "dim_2": 2}}),
        (
            "tucker --max-error 0.3 --method sthosvd --mode-order 2,1,0",
            {"max_error": 0.3, "method": "sthosvd", "mode_order": (2, 1, 0)},
        ),
        ("svd --rank 2 --rows dim_0 --rows dim_2", {"rank": 2, "rows": [0, 2]}),
        ("tucker --rank dim_0=2 --rank dim_2=1", {"rank": {"dim_0": 2, "dim_2": 1}}),
        ("tt --rank 3,2", {"rank": (3, 2)}),
        (
            "cp --rank 2 --method als --init random --starts 2 --seed 4",
            {"rank": 2, "method": "als", "init": "random", "starts": 2, "seed": 4},
        ),
    ],
)
def test_flags_mean_what_python_options_mean(cli, arguments, options):
    command, *flags = arguments.split()
    expected = getattr(tnd, command)(np.load("x.npy"), **options)
    assert cli(command, "x.npy", *flags, "-o", "m.zarr")["relative_error"] == expected.info.relative_error


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("svd absent.zarr --rank 2 -o m", "absent.zarr does not exist"),
        ("svd *.nc --rank 2 -o m", "matches no file"),
        ("svd x.npy --rank two -o m", "rank cannot be 'two'"),
        ("svd x.npy --rank 2", "-o"),
        ("svd x.npy --rnak 2 -o m", "--rank"),
        ("svd x.npy --rank 2 --dim dim_0 -o m", "in tnd that is '--rows'"),
        ("cp x.npy --rank 2 --n-iter-max 9 -o m", "in tnd that is '--max-iter'"),
        ("cp x.npy --rank 2 --max_iter 9 -o m", "did you mean '--max-iter'"),
        ("svd x.npy --rank 2 --rows dim0 -o m", "did you mean 'dim_0'"),
        ("tucker x.npy --max-error nan -o m", "max_error cannot be"),
        ("tucker x.npy --rank 2 --method hoi -o m", "'hooi'"),
        ("cp x.npy --rank 2 -o m --memory lots", "memory cannot be 'lots'"),
        ("cp x.npy --rank 2 -o m --memory 1kB", "give more memory"),
        ("cp x.npy --rank 2 -o m --cluster lokal", "lokal"),
        ("cp x.npy --rank 2 -o m --cluster local --workers 2 --memory 100MB", "too little"),
        ("evaluate x.npy x.npy", "not a model"),
        ("svdd", "did you mean 'svd'"),
        ("tucker x.npy --rank 2 --rank 3 -o m", "given twice"),
        ("new slurm -o x.npy", "never replaced"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(refused, tmp_path, command, message):
    assert message in refused(*command.split())
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]


def test_a_dry_run_prints_the_plan_and_reads_nothing(cli, tmp_path):
    stored(tmp_path / "x.zarr", np.ones((400, 200, 200), np.float32), (50, 100, 100))
    for chunk in (tmp_path / "x.zarr/c").rglob("*/*/*"):
        chunk.write_bytes(b"unreadable")
    streamed, kept = (
        cli("cp", "x.zarr", "--rank", 4, "--dry-run", "--memory", size) for size in ("50MiB", "1GiB")
    )
    assert (streamed["kept"], streamed["expected_passes"], kept["kept"], kept["expected_passes"]) == (
        False,
        3,
        True,
        1,
    )
    assert streamed["driver_bytes"] <= 50 * 2**20 < kept["driver_bytes"]


@pytest.mark.parametrize(("command", "flag"), [("cp", "--rank"), ("select-rank", "--ranks")])
def test_a_dry_run_says_what_missing_cells_would_add(cli, tmp_path, command, flag):
    x = planted((200, 160, 150), 4, 0.1, np.float32)
    stored(tmp_path / "integers.zarr", x.astype(np.int16), (25, 80, 75))
    assert "if_cells_are_missing" not in cli(command, "integers.zarr", flag, 4, "--dry-run")
    x[np.random.default_rng(0).random(x.shape) < 0.2] = np.nan
    tensor, reads = counted(tmp_path / "nan.zarr", x, (25, 80, 75))
    with budget(0.9 * x.nbytes):
        getattr(tnd, command.replace("-", "_"))(tensor, **{flag[2:]: 4})
    said = cli(command, "nan.zarr", flag, 4, "--dry-run", "--memory", "16MiB")["if_cells_are_missing"]
    fewest, most = map(int, re.search(r"(\d+) to (\d+) passes if they are scattered", said).groups())
    assert fewest <= max(reads.values()) <= most


@pytest.mark.parametrize("quiet", [False, True])
def test_progress_goes_to_standard_error(capsys, monkeypatch, quiet):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    assert main(["cp", "x.npy", "--rank", "2", "--method", "als", "-o", "m.zarr", *["--quiet"] * quiet]) == 0
    printed = capsys.readouterr()
    assert "relative error" in printed.out
    assert ("pass 3" in printed.err and "iB/s  error 0." in printed.err) != quiet
    assert bool(printed.err) != quiet


@pytest.mark.parametrize("quiet", [False, True])
def test_a_warning_is_in_the_result_and_quiet_prints_nothing_else(capsys, monkeypatch, quiet):
    monkeypatch.setattr(logging.getLogger("tnd"), "propagate", False)  # pytest's own handlers would take it
    arguments = "cp x.npy --rank 2 --method als --max-iter 1 -o m.zarr"
    assert main([*arguments.split(), *["--quiet"] * quiet]) == 0
    printed = capsys.readouterr()
    assert "stopped at max_iter" in printed.out
    assert printed.err == "" if quiet else "stopped at max_iter" in printed.err


@pytest.mark.parametrize("flags", ["--starts 1", "--model svd --rows dim_0,dim_1 --center"])
def test_a_choice_of_rank_is_printed_with_a_row_for_each(capsys, flags):
    assert main(["select-rank", "x.npy", "--ranks", "2-4", *flags.split()]) == 0
    first_words = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line]
    assert first_words == ["suggested", "model", "rank", "2", "3", "4"]


def test_the_starter_pipeline_runs_and_each_profile_can_be_written(cli, capsys, tmp_path):
    for profile in (ROOT / "cluster").glob("*.yaml"):
        assert main(["new", profile.stem]) == 0
        assert (tmp_path / profile.name).read_text() == profile.read_text()
    assert main(["new", "pipeline"]) == 0
    assert capsys.readouterr().out.endswith("pipeline.yaml\n")
    assert cli("run", "pipeline.yaml")["score"]["relative_error"] == pytest.approx(0.1, rel=0.02)
    assert (tmp_path / "runs/pipeline/page.html").exists()


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in STEPS_ONLY])
def test_every_option_is_a_flag_with_help(capsys, name):
    assert main([name, "--help"]) == 0
    printed = capsys.readouterr().out
    for option, field in OPERATIONS[name].options.model_fields.items():
        assert field.description
        assert f"--{option.replace('_', '-')}" in printed


def loaded_after(code):
    script = f"import sys\n{code}\nprint(*{{name.split('.')[0] for name in sys.modules}}, file=sys.stderr)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stderr.split()
    )


def test_help_loads_no_heavy_library_and_a_fit_loads_no_jax():
    assert not {"numpy", "dask", "xarray", "zarr", "jax"} & loaded_after(
        "from tnd.cli import main; main(['--help'])"
    )
    assert not {"jax", "matplotlib"} & loaded_after("import tnd; tnd.cp('x.npy', 2).save('m.zarr')")


def test_a_local_cluster_listens_on_loopback_only_and_leaves_nothing_behind():
    me, environment = psutil.Process(), dict(os.environ)
    before = set(me.children(recursive=True))
    with connect(ClusterOptions(cluster="local", workers=2, memory="2GiB")):
        workers = [child for child in set(me.children(recursive=True)) - before if child.net_connections()]
        sockets = [each for process in (me, *workers) for each in process.net_connections()]
    assert len(workers) == 2
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert not psutil.wait_procs(workers, timeout=30)[1]
    assert dict(os.environ) == environment
