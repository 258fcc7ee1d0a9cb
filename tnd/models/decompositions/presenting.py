"""The methods that hand a decomposition to people and to other programs. Each imports what it needs."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tnd.options.data import WriteOptions
from tnd.storage.output.destination import Destination

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Presenting:
    def plot(self, components: int | Sequence[int] | None = None) -> "Figure":
        """Factors against their coordinates, maps of two-dimensional patterns, the spectrum and convergence.

        `components` is how many leading ones to show, or a list of their numbers from 0.
        """
        from tnd.plots.models import sheet_of

        return sheet_of(self, components=components).figure()

    def to_csv(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a folder with a CSV file for each factor, and for every other array of the model."""
        from tnd.models.tensor.exports import write_csv

        write_csv(self, Destination(folder, "folder of factors", overwrite))

    def to_netcdf(
        self,
        path: str | os.PathLike[str],
        overwrite: bool = False,
        chunks: Sequence[int] | Mapping[str, int] | None = None,
    ) -> None:
        """Write the reconstruction as NetCDF-4, in bounded memory."""
        from tnd.models.tensor.exports import write_netcdf

        chunks = WriteOptions.parse({"chunks": chunks}).chunks
        write_netcdf(self, Destination(path, "tensor", overwrite), chunks)

    def to_tensorly(self, preprocessed: bool = False) -> Any:
        """TensorLy's `CPTensor`, `TuckerTensor` or `TTTensor`; an SVD gives the `CPTensor` of its matrix.

        Those types have no place for centring, scaling, weights or a mask, so a model with any is refused,
        unless `preprocessed` asks for the model of the preprocessed data.
        """
        from tnd.models.decompositions.conversion import to_tensorly

        return to_tensorly(self, preprocessed)
