"""Arguments for dask-jobqueue: the user's settings, safe defaults, and scripts in which text stays text.

dask-jobqueue pastes names and paths into its scripts as they are. The prologue, the extra directives and
the extra arguments are shell by their nature, and pass unchanged.
"""

import os
import re
import shlex
import sys
import time
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any

import dask

from tnd.budget import parse_memory
from tnd.cluster import slurm
from tnd.cluster.folders import private_folder
from tnd.errors import InputError, as_input_error, install_command
from tnd.options.cluster import Profile, QueueSettings

_CLASSES = {"slurm": "dask_jobqueue:SLURMCluster", "pbs": "dask_jobqueue:PBSCluster"}
_LOOPBACK = "127.0.0.1:0"
#: They stand in a job's header for values that need quotes. The folder's exists, so that it is not made.
_STAND_INS = {name: f"<{name}>" for name in ("job_name", "queue", "account", "walltime")}
_STAND_INS["log_directory"] = "/./././."
#: dask-jobqueue still takes these settings by their former names.
_FORMER_NAMES = {
    "account": "project",
    "job_directives_skip": "header_skip",
    "job_extra_directives": "job_extra",
    "job_script_prologue": "env_extra",
    "worker_extra_args": "extra",
}
#: sbatch lets these variables overrule a script's header, and so the profile.
_OVERRULING = {"queue": "SBATCH_PARTITION", "account": "SBATCH_ACCOUNT"}


def cluster_class(profile: Profile) -> type:
    try:
        found = resolve_name(_CLASSES.get(profile.type, profile.type))
    except Exception as error:  # importing a module can raise anything
        advice = f"; {install_command('jobqueue')}" if profile.type in _CLASSES else ""
        raise InputError(f"cannot load the cluster type {profile.type}: {error}{advice}") from error
    if not (isinstance(found, type) and hasattr(found, "scale")):
        raise InputError(f"{profile.type} is not a dask cluster class")
    return found


def setting(kind: Any, options: dict[str, Any], name: str) -> Any:
    """The profile's value, or else the one in the user's dask configuration."""
    value = options.get(name)
    if value is None:
        section = options.get("config_name") or kind.job_cls.config_name
        value = dask.config.get(f"jobqueue.{section}.{'name' if name == 'job_name' else name}", None)
    return setting(kind, options, _FORMER_NAMES[name]) if not value and name in _FORMER_NAMES else value


def shell_word(text: object) -> str:
    """`text` as one word. Only `$NAME` and `${NAME}` are expanded, as in the scratch folder `$TMPDIR`."""
    parts = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", os.path.expanduser(str(text)))  # noqa: PTH111
    return "".join(f'"{part}"' if n % 2 else shlex.quote(part) for n, part in enumerate(parts) if part)


def python_command(kind: Any, options: dict[str, Any]) -> str:
    """The shell words that start Python: a path, or a command such as one that enters a container."""
    python = setting(kind, options, "python") or sys.executable
    return shlex.quote(python) if os.path.exists(python) else python  # noqa: PTH110 (it may be too long)


def arguments(kind: Any, profile: Profile) -> dict[str, Any]:
    options = dict(profile.options)
    for name in ("cores", "memory"):
        if setting(kind, options, name) is None:
            raise InputError(
                f"say what {name} each job of workers gets: under options in the profile, or as "
                f"jobqueue.{kind.job_cls.config_name}.{name} in dask's configuration"
            )
    options |= _checked(kind, options)
    options["scheduler_options"] = {"dashboard_address": _LOOPBACK, **options["scheduler_options"]}
    for name, default in {"log_directory": "workers", "shared_temp_directory": "keys"}.items():
        folder = options[name] or private_folder(default)
        options[name] = os.path.expandvars(os.path.expanduser(folder))  # noqa: PTH111
    options["job_cls"] = _quoting_job_class(kind)
    return options


def _checked(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    from distributed.deploy.utils import nprocesses_nthreads

    given = {name: setting(kind, options, name) for name in QueueSettings.model_fields}
    checked = QueueSettings.parse({name: value for name, value in given.items() if value is not None})
    parse_memory(checked.memory)
    # Only if it is told their number does dask-jobqueue know which workers make up a job.
    processes = checked.processes or nprocesses_nthreads(checked.cores)[0]
    return {**checked.model_dump(), "processes": processes}


def directive_words(lines: Iterable[str]) -> list[str]:
    """Lines of a job's header as arguments of the submit command."""
    with as_input_error("cannot read the profile's directives", ValueError):
        return [word for line in lines for word in shlex.split(line)]


def _quoting_job_class(kind: Any) -> type:
    from distributed.deploy.spec import ProcessInterface

    is_slurm = kind.job_cls.config_name == "slurm"

    class Job(kind.job_cls):
        job_header: str
        submit_command: str
        slurm_job: slurm.SlurmJob | None = None
        #: When one of its workers was last seen, or it was refused. None while it is yet to begin.
        last_seen: float | None = None
        #: Why the job could not be submitted. dask would only log that, and wait for its worker.
        refusal: str | None = None

        def __init__(self, scheduler: str, name: str, security: Any = None, **options: Any) -> None:
            extra = list(setting(kind, options, "worker_extra_args") or [])
            if not any("--dashboard-address" in str(argument) for argument in extra):
                extra += ["--dashboard-address", _LOOPBACK]
            prologue = list(setting(kind, options, "job_script_prologue") or [])
            for role, path in key_files(security).items():
                if "\n" in path:  # dask would take such a path for the key itself, so give it that
                    prologue.append(f'export {tls_variable("worker", role)}="$(cat {shlex.quote(path)})"')
                else:
                    extra += [f"--tls-{role.replace('_', '-')}", shlex.quote(path)]
            scratch = setting(kind, options, "local_directory")
            options |= {
                "worker_extra_args": extra,
                "job_script_prologue": prologue,
                "python": python_command(kind, options),
                "local_directory": shell_word(scratch) if scratch else None,
            }
            unsafe = _values_needing_quotes(kind, options) if kind.job_cls.config_name in _CLASSES else {}
            super().__init__(
                scheduler, shlex.quote(str(name)), **options | {k: _STAND_INS[k] for k in unsafe}
            )
            self.name = name
            if is_slurm and self.submit_command == "sbatch":
                overruling = [
                    variable for key, variable in _OVERRULING.items() if setting(kind, options, key)
                ]
                self.submit_command = shlex.join(slurm.command("sbatch", ignoring=overruling))
            if unsafe:
                os.makedirs(options["log_directory"], exist_ok=True)  # noqa: PTH103
                if is_slurm and "log_directory" in unsafe:
                    unsafe["log_directory"] = _escape_slurm_pattern(unsafe["log_directory"])
                self._move_to_command({_STAND_INS[key]: value for key, value in unsafe.items()})

        async def start(self) -> None:
            try:
                await super().start()
            except (RuntimeError, OSError, ValueError) as error:
                self.refusal = str(error).rpartition("stderr:")[2].strip()
                self.last_seen = time.monotonic()
                await ProcessInterface.start(self)

        def _job_id_from_submit_output(self, out: str) -> str:
            id = super()._job_id_from_submit_output(out)
            if is_slurm:
                elsewhere = re.search(rf"{id}(?: on cluster |;)(\S+)", out)
                self.slurm_job = slurm.SlurmJob(id, elsewhere[1] if elsewhere else None)
                self.cancel_command = shlex.join(slurm.command("scancel", self.slurm_job.cluster))
            return id

        async def close(self) -> None:
            await super().close()
            await ProcessInterface.close(self)  # the cluster insists that its jobs say they are closed

        def _move_to_command(self, values: dict[str, str]) -> None:
            """Move header lines with a stand-in to the submit command, where any text can be quoted."""
            pattern = re.compile("|".join(map(re.escape, values)))
            kept = []
            for line in self.job_header.splitlines():
                if pattern.search(line):
                    words = [pattern.sub(lambda found: values[found[0]], word) for word in line.split()[1:]]
                    self.submit_command += f" {shlex.join(words)}"
                else:
                    kept.append(line)
            self.job_header = "\n".join(kept)

    Job.__name__ = kind.job_cls.__name__
    return Job


def key_files(security: Any) -> dict[str, str]:
    files = security.get_tls_config_for_role("worker") if security else {}
    return {role: path for role, path in files.items() if role != "ciphers" and path}


def tls_variable(process: str, role: str) -> str:
    """The environment variable that gives a worker or a client its `ca_file`, `cert` or `key`."""
    return f"dask_distributed__comm__tls__{role if role == 'ca_file' else f'{process}__{role}'}".upper()


def _escape_slurm_pattern(path: str) -> str:
    """Slurm reads % in the name of a log as a pattern, unless the name has a backslash, which it drops."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _values_needing_quotes(kind: Any, options: dict[str, Any]) -> dict[str, str]:
    values = {name: str(setting(kind, options, name) or "plain") for name in _STAND_INS}
    return {name: value for name, value in values.items() if shlex.quote(value) != value}
