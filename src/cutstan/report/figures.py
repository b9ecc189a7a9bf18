"""Shared plotting functions. They avoid pyplot, so no window opens and no backend is selected."""

import io
import warnings
from types import MethodType
from typing import TYPE_CHECKING

from cutstan.errors import create_missing_extra_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The Okabe-Ito palette, which is colour-blind safe.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c8c00")
TEXT_COLOUR, GREY, RED = "#222222", "#888888", "#c0392b"


def get_colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def format_label(text: str, max_length: int = 32) -> str:
    """Truncates `text` to `max_length`, and escapes `$` so that matplotlib does not parse it as mathtext."""
    return (text if len(text) <= max_length else f"{text[: max_length - 9]}…{text[-8:]}").replace("$", r"\$")


def create_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise create_missing_extra_error("plots", "A plot or a report", error) from None
    figure = Figure(figsize=(width, height), facecolor="white")
    vars(figure)["_repr_png_"] = MethodType(render_image, figure)  # Jupyter needs this without pyplot
    return figure


def create_panels(panel_count: int, max_columns: int = 3) -> tuple["Figure", list["Axes"]]:
    column_count = max(min(panel_count, max_columns), 1)
    row_count = -(-panel_count // column_count)
    figure = create_figure(max(3.3 * column_count, 5.5), 2.6 * row_count + 0.6)
    figure.set_layout_engine("constrained", wspace=0.06, hspace=0.08)
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
    return figure, axes


def render_image(figure: "Figure", format: str = "png") -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=format, dpi=130)
    return buffer.getvalue()
