"""The paper's training NLL, and held-out NLL on nltcs.

python -m benchmarks.density_quality paper|nltcs DATA_FOLDER

DATA_FOLDER holds categorical/NAME.csv and nltcs/{train,valid,test}.csv.
"""

import argparse
from pathlib import Path

import tnd

MODELS = ["hmm", "positive", "born", "lps", "complex-lps"]
# At ranks 4 and 8 for each model, read off the plots of Glasser et al. 2019 to about ±0.1 (biofam ±0.2).
PAPER = {
    "biofam": [8.0, 6.0, 8.1, 5.9, 7.1, 5.7, 6.9, 5.7, 6.8, 5.7],
    "lymphography": [12.6, 11.5, 12.65, 11.4, 11.8, 10.0, 11.6, 9.8, 11.3, 9.55],
    "spect": [11.6, 10.3, 11.5, 10.3, 10.9, 9.1, 10.6, 9.0, 10.3, 8.8],
    "votes": [9.6, 9.0, 9.5, 9.0, 9.3, 8.35, 9.15, 8.2, 9.0, 8.0],
    "tumor": [8.7, 8.1, 8.6, 8.1, 8.2, 7.2, 8.0, 7.2, 7.8, 7.0],
    "flare": [5.9, 5.7, 6.0, 5.7, 5.8, 5.6, 5.8, 5.5, 5.7, 5.4],
}


def paper(folder: Path, data: list[str]) -> None:
    options = {"validation": None, "column_order": "given", "starts": 3}
    for name in data:
        for at, rank in enumerate((4, 8)):
            path = folder / "categorical" / f"{name}.csv"
            ours = [tnd.fit_density(path, model=model, rank=rank, **options).nll(path) for model in MODELS]
            pairs = (f"{own:.3f} ({theirs})" for own, theirs in zip(ours, PAPER[name][at::2], strict=True))
            print("", name, rank, *pairs, "", sep=" | ", flush=True)


def nltcs(folder: Path, models: list[str]) -> None:
    train, valid, test = (folder / "nltcs" / f"{split}.csv" for split in ("train", "valid", "test"))
    for model in models:
        ranks = (4, 8, 12) if model.endswith("lps") else (4, 8, 16, 32)
        fits = [tnd.fit_density(train, model=model, rank=rank, validation=valid) for rank in ranks]
        best = min(fits, key=lambda fit: fit.info.details["validation_nll"])
        print(f"| {model} | {best.rank} | {best.nll(valid):.4f} | {best.nll(test):.4f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["paper", "nltcs"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="*", help="some of the data sets (paper) or of the models (nltcs)")
    parsed = parser.parse_args()
    if parsed.task == "paper":
        paper(parsed.folder, parsed.only or list(PAPER))
    else:
        nltcs(parsed.folder, parsed.only or [*MODELS, "complex-born"])
