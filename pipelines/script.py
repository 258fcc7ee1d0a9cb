"""A pipeline as a script: PCA of a tensor, with as many components as an error bound needs.

    tnd run pipelines/script.py --cluster local --set error=0.2

`tnd run` and `tnd submit` start the cluster, so the script needs neither a client nor a __main__ guard.
"""

import tnd

params = tnd.params(error=0.15, output="runs/script")

x = tnd.generate(shape=(200, 60, 80), dims=("time", "y", "x"), rank=5, noise=0.1)
model = tnd.svd(x, max_error=params["error"], rows="time", center=True)
model.save(f"{params['output']}/pca-{params['error']}.zarr", overwrite=True)
print(model)
