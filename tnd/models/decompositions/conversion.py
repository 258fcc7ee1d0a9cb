"""Makes decompositions from TensorLy's types."""

from typing import Any

import numpy as np

from tnd.errors import InputError
from tnd.kernels.boxes import Aligned
from tnd.kernels.canonical import cp_form, train_form, tucker_form
from tnd.kernels.linalg import double
from tnd.kernels.tucker import mode_product
from tnd.labels.tensor import Labels, take_labels
from tnd.models.base import FitInfo
from tnd.models.decompositions.base import Decomposition, import_tensorly
from tnd.models.decompositions.cp import CpModel, cp_parts
from tnd.models.decompositions.tt import TtModel, train_parts
from tnd.models.decompositions.tucker import TuckerModel, tucker_parts
from tnd.models.tensor.base import TensorModel
from tnd.storage.arrays.labelled import default_dims
from tnd.storage.arrays.opened import paths_behind


def _tucker_parts(core: np.ndarray, *factors: np.ndarray) -> list[Aligned]:
    bases = {}
    longest = int(np.argmax([len(factor) for factor in factors]))
    for mode, factor in enumerate(factors):
        bases[mode], triangle = np.linalg.qr(factor)
        core = mode_product(core, triangle.T, mode)
    return tucker_parts(*tucker_form(core, bases, longest, rotate=True))


def _tt_parts(*given: np.ndarray) -> list[Aligned]:
    cores = list(given)
    for mode in range(len(cores) - 1):
        left, size, right = cores[mode].shape
        basis, triangle = np.linalg.qr(cores[mode].reshape(-1, right))
        cores[mode] = basis.reshape(left, size, -1)
        cores[mode + 1] = np.tensordot(triangle, cores[mode + 1], 1)
    return train_parts(train_form(cores, int(np.argmax([core.shape[1] for core in cores]))))


def _labels(like: Any, shape: tuple[int, ...]) -> Labels:
    if like is None:
        return Labels(default_dims(len(shape)), shape)
    labels = like.labels if isinstance(like, TensorModel) else take_labels(like)[1]
    if labels.shape != shape:
        raise InputError(f"like has shape {labels.shape}, but the TensorLy model has shape {shape}")
    return labels


def from_tensorly(value: Any, like: Any = None) -> Any:
    """A model from TensorLy's `CPTensor`, `TuckerTensor` or `TTTensor`.

    `like` is a tensor or a model whose dims and labels it takes. The model stands for the same tensor, in
    tnd's form: unit columns and falling weights for CP, and orthonormal factors or cores for the others.
    """
    tl = import_tensorly()
    forms: dict[type, tuple[type[Decomposition], Any]] = {
        tl.cp_tensor.CPTensor: (CpModel, lambda weights, *factors: cp_parts(*cp_form(weights, factors))),
        tl.tucker_tensor.TuckerTensor: (TuckerModel, _tucker_parts),
        tl.tt_tensor.TTTensor: (TtModel, _tt_parts),
    }
    if type(value) not in forms:
        raise InputError(f"give TensorLy's CPTensor, TuckerTensor or TTTensor, not a {type(value).__name__}")
    model_type, to_parts = forms[type(value)]
    arrays = [tl.to_numpy(array) for array in (value if model_type is TtModel else [value[0], *value[1]])]
    if len(arrays) - (model_type is not TtModel) < 2 or not all(np.isfinite(array).all() for array in arrays):
        raise InputError("the TensorLy model must have two or more dims, and only finite values")
    dtype = np.result_type(*arrays, np.float32)
    parts = to_parts(*(double(array.astype(dtype)) for array in arrays))
    real = np.finfo(dtype).dtype  # the weights of a complex model are real
    parts = [Aligned(p.array.astype(dtype if p.array.dtype.kind == "c" else real), p.modes) for p in parts]
    shape = tuple(len(part.array) for part in parts if part.modes)
    inputs = like.info.inputs if isinstance(like, TensorModel) else paths_behind(like)
    info = FitInfo(method="tensorly", passes=0, seconds=0.0, stop_reason="converted", inputs=inputs)
    return model_type(_labels(like, shape), parts, (), info)
