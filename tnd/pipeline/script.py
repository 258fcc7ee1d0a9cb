"""Runs a Python script as a pipeline, on the cluster that was asked for."""

import sys
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tnd.errors import InputError, TndError, unknown_name
from tnd.options.cluster import ClusterOptions
from tnd.redaction import redacted

_settings: ContextVar[Mapping[str, Any] | None] = ContextVar("settings", default=None)


def params(**defaults: Any) -> dict[str, Any]:
    """A pipeline script's parameters: these defaults, with what `--set` gave in their place."""
    settings = _settings.get() or {}
    for name in settings.keys() - defaults.keys():
        raise InputError(f"cannot set {name}: {unknown_name('parameter', name, defaults)}")
    return {**defaults, **settings}


class Script:
    def __init__(self, path: Path, text: bytes, settings: dict[str, Any], cluster: dict[str, Any]) -> None:
        try:
            self.code = compile(text, str(path), "exec")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"cannot read the script {path}: {error}") from error
        if settings and b"params" not in text:
            raise InputError(f"cannot set {min(settings)}: the script does not call tnd.params")
        self.path = path
        self.settings = settings
        self.cluster = ClusterOptions.parse(cluster).anchored(Path.cwd())

    def run(self) -> None:
        from tnd.cluster.connect import connect

        # It does not become the module __main__, which new worker processes would import and so run again.
        names = {"__name__": "__main__", "__file__": str(self.path)}
        with connect(self.cluster):
            arguments, sys.argv = sys.argv, [str(self.path)]
            sys.path.insert(0, str(self.path.parent))
            token = _settings.set(self.settings)
            try:
                exec(self.code, names)
            except SystemExit as ending:
                if ending.code:
                    raise TndError(f"{self.path.name} exited with {ending.code}") from None
            except TndError as error:
                raise type(error)(f"{self._line(error)}: {error}") from error
            except Exception as error:
                lines = traceback.format_exception(type(error), error, error.__traceback__.tb_next)  # type: ignore[union-attr]
                sys.stderr.write(redacted("".join(lines)))
                raise TndError(f"{self._line(error)}: {type(error).__name__}: {error}") from error
            finally:
                _settings.reset(token)
                sys.argv = arguments
                sys.path.remove(str(self.path.parent))

    def _line(self, error: Exception) -> str:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(self.path)]
        return f"{self.path.name}, line {lines[-1]}"
