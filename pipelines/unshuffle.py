"""Shuffles an image's rows and columns, hides 80% of its pixels, and puts it back together.

    tnd run pipelines/unshuffle.py --set image=photo.jpg

The default image is matplotlib's sample portrait of Grace Hopper (US Navy, public domain).
"""

from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib import cbook
from matplotlib.figure import Figure

import tnd

portrait = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
params = tnd.params(image=portrait, seen=0.2, epochs=None, output="runs/unshuffle")
output, rng = Path(params["output"]), np.random.default_rng(0)

image = tnd.open_tensor(params["image"]).compute()
seen = xr.DataArray(rng.random(image.shape[:2]) < params["seen"], dims=("row", "column"))
shuffles = {dim: rng.permutation(image.sizes[dim]) for dim in ("row", "column")}
given = image.where(seen).isel(shuffles)

model = tnd.fit_embedding(given, epochs=params["epochs"])
model.save(output / "model.zarr", overwrite=True)
print(model)

orders = {dim: model.ordering(dim) for dim in shuffles}
for dim, order in orders.items():  # no data can tell an order from its reverse, so turn the picture upright
    if np.corrcoef(shuffles[dim][order], np.arange(len(order)))[0, 1] < 0:
        orders[dim] = order[::-1]
pictures = {
    "Original": image,
    f"Given: shuffled, {params['seen']:.0%} seen": given,
    "Reordered": given.isel(orders),
    "Reordered and completed": model.reconstruct().isel(orders),
}

figure = Figure((10, 2.5 * image.shape[0] / image.shape[1] + 0.3), layout="constrained")
for axes, (title, picture) in zip(figure.subplots(1, 4), pictures.items(), strict=True):
    axes.imshow(picture.fillna(0.5).clip(0, 1).values, cmap="gray", vmin=0, vmax=1)
    axes.set_title(title, fontsize="medium")
    axes.set_axis_off()
figure.savefig(output / "unshuffle.jpg", dpi=120)
