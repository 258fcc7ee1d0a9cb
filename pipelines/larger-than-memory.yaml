# Factorizes a 4 GiB tensor within 512 MiB. It needs 4 GiB of disk.
#   tnd run pipelines/larger-than-memory.yaml
# Stop it at any moment and run it again: it goes on from its last pass.
params: {times: 4096, budget: 512MiB}
memory: ${budget}
output: ../runs/larger-than-memory

steps:
  data: {do: generate, shape: ["${times}", 512, 512], dims: [time, y, x], rank: 8, noise: 0.1}
  fit:  {do: cp, input: data, rank: 8}
