"""Redraws the comparison of Glasser, Sweke, Pancotti, Eisert and Cirac (NeurIPS 2019, arXiv:1907.03741).

python pipelines/paper_comparison.py DATA_FOLDER OUTPUT_FOLDER [--ranks 2 4 8] [--starts 3]

For each CSV file in DATA_FOLDER it plots the training NLL against rank for each model, and for uniform random
20 × 20 matrices the KL against rank. The figures go to a new OUTPUT_FOLDER as CSV and PNG.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import tnd

MODELS = ["hmm", "positive", "born", "complex-born", "lps", "complex-lps"]


def table_fits(files: list[Path], models: list[str], ranks: list[int], starts: int) -> Iterator[dict]:
    for file in files:
        for model in models:
            for rank in ranks:
                fit = tnd.fit_density(
                    file, model=model, rank=rank, validation=None, column_order="given", starts=starts
                )
                print(f"{file.stem}, {model}, rank {rank}: NLL {fit.info.loss:.3f}", flush=True)
                yield {"data": file.stem, "model": model, "rank": rank, "nll": fit.info.loss}


def matrix_fits(models: list[str], ranks: list[int], matrices: int) -> Iterator[dict]:
    for model in (model for model in models if model != "hmm"):
        for rank in ranks:
            for seed in range(matrices):
                matrix = np.random.default_rng(seed).random((20, 20))
                kl = tnd.fit_pmf(matrix, model=model, rank=rank).kl(matrix)
                yield {"data": "random 20 × 20", "matrix": seed, "model": model, "rank": rank, "kl": kl}


def draw(results: pd.DataFrame, measure: str, path: Path) -> None:
    panels = results.groupby("data")
    across = min(3, len(panels))
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(4.2 * across, 3.4 * down), layout="constrained")
    for position, (name, rows) in enumerate(panels, 1):
        axes = figure.add_subplot(
            down, across, position, title=name, xlabel="rank", ylabel=f"{measure.upper()} (nats)"
        )
        for model, fits in rows.groupby("model", sort=False):
            means = fits.groupby("rank")[measure].mean().clip(lower=1e-16)
            axes.plot(means, marker="o", label=model, color=f"C{MODELS.index(model)}")
        axes.set_yscale("log" if measure == "kl" else "linear")
    figure.axes[0].legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 6, 8])
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--matrices", type=int, default=10)
    arguments = parser.parse_args()
    if not (files := sorted(arguments.data.glob("*.csv"))):
        parser.error(f"{arguments.data} holds no CSV file")
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists; choose a new folder")
    arguments.output.mkdir(parents=True)
    comparisons = {
        "nll": table_fits(files, arguments.models, arguments.ranks, arguments.starts),
        "kl": matrix_fits(arguments.models, arguments.ranks, arguments.matrices),
    }
    for measure, fits in comparisons.items():
        if not (results := pd.DataFrame(fits)).empty:
            results.to_csv(arguments.output / f"{measure}.csv", index=False)
            draw(results, measure, arguments.output / f"{measure}.png")


if __name__ == "__main__":
    main()
