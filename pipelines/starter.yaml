# A pipeline to start from. It runs as it is, on synthetic data:
#   tnd run THIS_FILE --dry-run
#   tnd run THIS_FILE --set rank=4
# Paths are relative to this file. Results go to runs/ beside it, unless you add `output: FOLDER`.
params: {rank: 3}
cluster: threads   # or local, a scheduler's address, or a profile such as `tnd new slurm` writes

steps:
  # For your own data: {do: ingest, input: "archive/*.nc", variable: t2m}
  data:  {do: generate, shape: [120, 40, 60], dims: [time, lat, lon], rank: 3, noise: 0.1}
  # `do` is a command, such as svd, tucker or tt, and takes the options that `tnd COMMAND --help` lists.
  fit:   {do: cp, input: data, rank: "${rank}"}
  score: {do: evaluate, model: fit, input: data, along: time}
  page:  {do: report, input: score}
