"""A sheet of panels, which becomes a figure on the screen or a picture in a page."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Panel = Callable[[Axes], object]

_PANEL_INCHES = (4.6, 2.7)


def literal(label: object, width: int = 48) -> str:
    """A user's label as one short line that matplotlib does not read as a formula."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(label))
    return (text if len(text) <= width else f"{text[: width - 1]}…").replace("$", r"\$")


@dataclass(frozen=True)
class Sheet:
    title: str
    #: Row by row.
    panels: Sequence[Panel]
    columns: int = 2

    def _draw(self, new_figure: Callable[..., Figure]) -> Figure:
        columns = min(self.columns, len(self.panels))
        rows = math.ceil(len(self.panels) / columns)
        size = (_PANEL_INCHES[0] * max(columns, 1.5), _PANEL_INCHES[1] * rows + 0.4)
        figure = new_figure(figsize=size, layout="constrained")
        figure.suptitle(literal(self.title, 100))
        grid = figure.add_gridspec(rows, columns, hspace=0.06, wspace=0.04)
        for number, panel in enumerate(self.panels):
            axes = figure.add_subplot(grid[number])
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelsize="small")
            panel(axes)
            # A title with a stated place saves matplotlib from measuring every tick to find one.
            axes.set_title(axes.get_title(), fontsize="medium", y=1.02)
        return figure

    def figure(self) -> Figure:
        """A figure that pyplot knows, so that `pyplot.show()` and notebooks show it."""
        from matplotlib import pyplot

        return self._draw(pyplot.figure)

    def svg(self) -> bytes:
        """The sheet as SVG. Text stays text, so that the browser draws it in any script."""
        picture = io.BytesIO()
        settings = {"svg.fonttype": "none", "svg.hashsalt": "tnd", "svg.image_inline": True}
        with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            self._draw(Figure).savefig(picture, format="svg", dpi=130, metadata={"Date": None})
        return picture.getvalue()
