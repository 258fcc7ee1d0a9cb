"""Profiles, and the job scripts that they make."""

import json
import os
import shlex
import subprocess
import sys
import time

import dask
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tnd
from tests.support.processes import LONG, ROOT, assert_same_fit, long_fit, until, write_tensor, write_yaml
from tnd.cluster.connect import connect
from tnd.cluster.jobqueue import shell_word
from tnd.cluster.managed import class_and_arguments
from tnd.cluster.resources import active_client
from tnd.options.cluster import ClusterOptions, Profile

pytestmark = pytest.mark.usefixtures("state_folder")
AWKWARD = "a \"b\" 'c' $(touch ran) `touch ran`;\ntouch ran"


def worker_job(profile):
    _, arguments = class_and_arguments(profile)
    for name in ("scheduler_options", "shared_temp_directory", "security"):
        del arguments[name]
    return arguments.pop("job_cls")("tls://127.0.0.1:1", "worker 0", **arguments)


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "cluster").glob("*.yaml")))
def test_the_shipped_profiles_are_valid(name):
    profile = ClusterOptions(cluster=str(ROOT / "cluster" / name)).profile()
    assert profile.workers or profile.adapt
    if profile.type in ("slurm", "pbs"):
        assert "01:00:00" in worker_job(profile).job_header


@pytest.mark.parametrize(("kind", "flag"), [("slurm", "#SBATCH -p"), ("pbs", "#PBS -q")])
def test_the_users_own_settings_hold_where_the_profile_is_silent(kind, flag):
    own = {"cores": 8, "memory": "8GB", "queue": "mine", "worker-extra-args": ["--lifetime", "55m"]}
    with dask.config.set({f"jobqueue.{kind}.{key}": value for key, value in own.items()}):
        script = worker_job(
            Profile.parse({"type": kind, "options": {"cores": "3", "processes": 1}})
        ).job_script()
    for expected in (f"{flag} mine", "--nthreads 3", "--lifetime 55m"):
        assert expected in script


@pytest.mark.filterwarnings("ignore:.*has been renamed to")
def test_former_names_of_settings_and_single_lines_hold():
    former = {"extra": ["--lifetime", 60], "env_extra": "module load python", "job_extra": "--qos=long"}
    options = {"cores": 1, "memory": "1GB", "project": "climate", **former}
    script = worker_job(Profile.parse({"type": "slurm", "options": options})).job_script()
    assert {"module load python", "#SBATCH --qos=long", "#SBATCH -A climate"} <= set(script.splitlines())
    assert "--lifetime 60" in script


@pytest.mark.parametrize("kind", ["slurm", "pbs"])
def test_names_and_paths_stay_text_in_a_workers_script(kind, tmp_path):
    python = tmp_path / AWKWARD
    python.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv))")
    python.chmod(0o700)
    options = {"cores": 1, "memory": "1GB", "python": str(python), "local-directory": f"$SCRATCH/{AWKWARD}"}
    job = worker_job(
        Profile.parse({"type": kind, "options": {**options, "job_name": AWKWARD, "queue": "a b"}})
    )
    environment = {**os.environ, "SCRATCH": "/fast disk"}
    printed = subprocess.check_output(["bash", "-c", job.job_script()], cwd=tmp_path, env=environment)
    assert {f"/fast disk/{AWKWARD}", "worker 0"} <= set(json.loads(printed))
    assert {AWKWARD, "a b"} <= set(shlex.split(job.submit_command))
    assert not (tmp_path / "ran").exists()


@given(st.text("a $(){}`'\"\\\n;*!#", min_size=1).filter(lambda text: "$a" not in text and "${a" not in text))
def test_any_text_is_one_shell_word(text):
    assert (
        subprocess.check_output(["bash", "-c", f"printf '[%s]' {shell_word(text)}"], text=True) == f"[{text}]"
    )


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"type": "slrum"}, "did you mean 'slurm'"),
        ({"type": "slurm", "wokers": 2}, "did you mean 'workers'"),
        ({"type": "slurm", "driver": {"coers": 2}}, "did you mean 'cores'"),
        ({"type": "slurm"}, "say what cores each job"),
        ({"type": "pbs", "options": {"cores": 1, "memory": "1GB", "qeue": "a"}}, "'qeue'"),
        *(
            ({"type": "slurm", "options": {"cores": 1, "memory": "1GB", "interface": "lo", **bad}}, message)
            for bad, message in [
                ({"cores": "many"}, "cores cannot be 'many'"),
                ({"processes": 0}, "processes cannot be 0"),
                ({"memory": "lots"}, "memory cannot be 'lots'"),
                ({"python": 3}, "python cannot be 3"),
                ({"log_directory": ["a"]}, "log_directory cannot be"),
                ({"scheduler_options": 3}, "scheduler_options cannot be 3"),
                ({"scheduler_options": {"prot": 1}}, "'prot'"),
                ({"interface": "nowhere0"}, "'nowhere0' is not a valid network interface"),
                ({"job_script_prologue": 3}, "job_script_prologue cannot be 3"),
            ]
        ),
        ({"type": "local", "adapt": {"minimum": 3, "maximum": 2}}, "minimum is above maximum"),
        ({"type": "local", "workers": 1, "adapt": {"maximum": 2}}, "either workers or adapt"),
        ({"type": "absent_package:Cluster"}, "cannot load the cluster type"),
        ({"type": "os:system", "options": {"command": "true"}}, "not a dask cluster class"),
    ],
)
def test_a_bad_profile_is_refused(tmp_path, refused, document, message):
    data = write_tensor(tmp_path / "x.zarr", (20, 4, 3))
    profile = write_yaml(tmp_path / "profile.yaml", **document)
    assert message in refused("cp", data, "--rank=1", "-o", tmp_path / "m.zarr", "--cluster", profile)


def test_any_cluster_class_can_be_named_and_gets_tls(tmp_path):
    data = write_tensor(tmp_path / "x.zarr")
    options = {"n_workers": 0, "host": "127.0.0.1", "threads_per_worker": 1, "processes": True}
    profile = write_yaml(tmp_path / "c.yaml", type="distributed:LocalCluster", workers=1, options=options)
    with connect(ClusterOptions(cluster=str(profile))):
        assert [address[:16] for address in active_client().nthreads()] == ["tls://127.0.0.1:"]
        results = tnd.run(
            write_yaml(tmp_path / "p.yaml", steps={"fit": {**LONG, "input": data, "max_iter": 2}})
        )
    assert_same_fit(results["fit"], long_fit(data, max_iter=2))


def test_adaptive_scaling_adds_workers_under_load(tmp_path):
    profile = write_yaml(tmp_path / "c.yaml", type="local", adapt={"maximum": 2}, memory="2GiB")
    with connect(ClusterOptions(cluster=str(profile))):
        client = active_client()
        assert len(client.nthreads()) == 1
        load = client.map(time.sleep, [0.5] * 1000, pure=False)
        until(lambda: len(client.nthreads()) == 2, "a second worker joins")
        client.cancel(load)
