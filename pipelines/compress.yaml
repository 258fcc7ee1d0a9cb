# Compresses a tensor so that the relative error is at most a bound, and checks the error at each time.
#   tnd run pipelines/compress.yaml --set error=0.02
# For your own data, make the first step {do: open, path: your.zarr, variable: name}.
params: {error: 0.05}
output: ../runs/compress-${error}

steps:
  data:     {do: generate, shape: [120, 90, 180], dims: [time, lat, lon], rank: 10, noise: 0.01}
  packed:   {do: tucker, input: data, max_error: "${error}"}
  check:    {do: evaluate, model: packed, input: data, along: time}
  unpacked: {do: reconstruct, model: packed}
