# Fits CP at six ranks, side by side on the workers. The error stops falling at the planted rank, 4.
#   tnd run pipelines/rank-sweep.yaml
# The table is in runs/rank-sweep/fit/table.csv. Add a rank and run again: only that one is fitted.
cluster: local
workers: 2
output: ../runs/rank-sweep

steps:
  data:  {do: generate, shape: [100, 60, 40], dims: [neuron, time, trial], rank: 4, noise: 0.1}
  early: {do: select, input: data, where: {trial: {from: 0, to: 29}}}
  fit:   {do: cp, input: early, sweep: {rank: [1, 2, 3, 4, 5, 6]}}
