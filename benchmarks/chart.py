"""Draws the README's chart from the first table of docs/performance.md: `python -m benchmarks.chart`."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main():
    table = (DOCS / "performance.md").read_text().split("| Job |")[1].split("\n\n")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()[2:]]
    figure = Figure((8, 4.6), layout="constrained")
    axes = figure.subplots()
    for place, (_, _, peer, theirs, ours, speed, *_) in enumerate(rows):
        bars = ((theirs, -0.2, "#b4b4b4", peer), (ours, 0.2, "#1f6fb4", f"tnd: {speed}"))
        for seconds, offset, colour, label in bars:
            bar = axes.barh(place + offset, float(seconds.removesuffix(" s")), 0.4, color=colour)
            axes.bar_label(bar, [label], padding=3, fontsize=7.5)
    axes.set_yticks(range(len(rows)), [f"{job}, {data}" for job, data, *_ in rows], fontsize=9)
    axes.set(xlabel="Seconds from a zarr store to a result, on two cores", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlim(right=1.35 * axes.get_xlim()[1])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "pictures" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
