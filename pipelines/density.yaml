# Fits a density model to a small survey, scores its rows, fills its gaps and draws new rows.
# Run it with `tnd run pipelines/density.yaml`. survey.csv is synthetic.
output: ../runs/density

steps:
  fit:    {do: density, input: survey.csv, exclude: id, model: lps, rank: 3}
  scores: {do: score, model: fit, input: survey.csv, keep: id}
  filled: {do: impute, model: fit, input: survey.csv, keep: id}
  older:  {do: sample, model: fit, rows: 1000, given: {age: 60+}, seed: 1}
