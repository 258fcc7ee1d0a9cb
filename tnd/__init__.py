"""Factorize labelled tensors that are too large for memory.

`__init__.pyi` lists the public names. Each is imported on first use, so `import tnd` loads no heavy library.
"""

import lazy_loader

from tnd import errors as errors

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("tnd")
    return _import_name(name)
