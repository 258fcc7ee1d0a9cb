"""Converts decompositions to and from TensorLy's types."""

from types import ModuleType
from typing import Any

import numpy as np

from tnd.budget import memory_budget
from tnd.errors import InputError, MemoryBudgetError
from tnd.kernels.boxes import Aligned
from tnd.kernels.canonical import cp_form, train_form, tucker_form
from tnd.kernels.linalg import double
from tnd.kernels.tucker import from_front, mode_product
from tnd.labels.tensor import Labels, take_labels
from tnd.models.base import FitInfo
from tnd.models.decompositions.base import Decomposition
from tnd.models.decompositions.cp import CpModel, cp_parts
from tnd.models.decompositions.tt import TtModel, train_parts
from tnd.models.decompositions.tucker import TuckerModel, tucker_parts
from tnd.storage.arrays.labelled import default_dims
from tnd.storage.arrays.opened import paths_behind


def _tensorly() -> ModuleType:
    try:
        import tensorly
    except ImportError:
        raise InputError("converting to or from TensorLy's types needs: pip install tensorly") from None
    return tensorly


def to_tensorly(model: Any, preprocessed: bool) -> Any:
    if model.preprocessing and not preprocessed:
        raise InputError(
            "TensorLy's types have no place for this model's centring, scaling, weights or mask; "
            "preprocessed=True gives the model of the preprocessed data"
        )
    tl = _tensorly()
    whole = model.parts[0].modes if model.kind == "tucker" else ()
    cells = sum(part.array.size for part in model.parts) + sum(model.shape[mode] ** 2 for mode in whole)
    if cells * model.dtype.itemsize > memory_budget():
        raise MemoryBudgetError(
            f"TensorLy holds a model in memory, and this one's {cells:,} numbers are over the memory budget"
        )
    first, *rest = arrays = [np.array(part.array) for part in model.parts]
    if model.kind == "tt":
        return tl.tt_tensor.TTTensor([tl.tensor(core.swapaxes(0, 1)) for core in arrays])
    if model.kind == "tucker":
        for mode in whole:
            rest.insert(mode, np.eye(model.shape[mode], dtype=model.dtype))
        return tl.tucker_tensor.TuckerTensor((tl.tensor(from_front(first, whole)), [*map(tl.tensor, rest)]))
    # The parts of an SVD, with each side's dims merged, are those of a CP model of its matrix.
    factors = [tl.tensor(side.reshape(-1, model.rank)) for side in rest]
    return tl.cp_tensor.CPTensor((tl.tensor(first), factors))


def _cp_parts(weights: np.ndarray, *factors: np.ndarray) -> list[Aligned]:
    return cp_parts(*cp_form(weights, factors))


def _tucker_parts(core: np.ndarray, *factors: np.ndarray) -> list[Aligned]:
    bases, longest = {}, int(np.argmax([len(factor) for factor in factors]))
    for mode, factor in enumerate(factors):
        bases[mode], triangle = np.linalg.qr(factor)
        core = mode_product(core, triangle.T, mode)
    return tucker_parts(*tucker_form(core, bases, longest, rotate=True))


def _tt_parts(*given: np.ndarray) -> list[Aligned]:
    cores = list(given)
    for mode in range(len(cores) - 1):
        left, size, right = cores[mode].shape
        basis, triangle = np.linalg.qr(cores[mode].reshape(-1, right))
        cores[mode], cores[mode + 1] = (
            basis.reshape(left, size, -1),
            np.tensordot(triangle, cores[mode + 1], 1),
        )
    return train_parts(train_form(cores, int(np.argmax([core.shape[1] for core in cores]))))


def _labels(like: Any, shape: tuple[int, ...]) -> Labels:
    if like is None:
        return Labels(default_dims(len(shape)), shape)
    labels = like.labels if isinstance(like, Decomposition) else take_labels(like)[1]
    if labels.shape != shape:
        raise InputError(f"like has shape {labels.shape}, but the TensorLy model has shape {shape}")
    return labels


def from_tensorly(value: Any, like: Any = None) -> Any:
    """A model from TensorLy's `CPTensor`, `TuckerTensor` or `TTTensor`.

    `like` is a tensor or a model whose dims and labels it takes. The model stands for the same tensor, in
    tnd's form: unit columns and falling weights for CP, and orthonormal factors or cores for the others.
    """
    tl = _tensorly()
    forms: dict[type, tuple[type[Decomposition], Any]] = {
        tl.cp_tensor.CPTensor: (CpModel, _cp_parts),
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
    inputs = like.info.inputs if isinstance(like, Decomposition) else paths_behind(like)
    info = FitInfo(method="tensorly", passes=0, seconds=0.0, stop_reason="converted", inputs=inputs)
    return model_type(_labels(like, shape), parts, (), info)
