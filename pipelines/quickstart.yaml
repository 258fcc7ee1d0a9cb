# Makes a noisy tensor of CP rank 6, fits all four decompositions to it, and checks one of them.
# Run it with `make demo`, or with `tnd run pipelines/quickstart.yaml`.
cluster: local
workers: 2
output: ../runs/quickstart

steps:
  data:    {do: generate, shape: [400, 200, 200], dims: [time, y, x], rank: 6, noise: 0.1}
  svd:     {do: svd, input: data, rank: 6, rows: time, center: true}
  tucker:  {do: tucker, input: data, max_error: 0.11}
  tt:      {do: tt, input: data, rank: 6}
  cp:      {do: cp, input: data, rank: 6}
  score:   {do: evaluate, model: cp, input: data}
  cleaned: {do: reconstruct, model: cp}
