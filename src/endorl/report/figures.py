"""Creation and PNG encoding of Matplotlib figures, without pyplot's global state."""

from io import BytesIO
from typing import Any

from matplotlib.figure import Figure


def create_figure(width: float, height: float, *shape: int, **options: Any) -> tuple[Figure, Any]:
    """Create a figure with constrained layout.

    Args:
        width: The width in inches.
        height: The height in inches.
        *shape: The number of rows and of columns of axes, by default one each.
        **options: Further keywords of `Figure.subplots`.

    Returns:
        The figure, and its axes as `Figure.subplots` returns them.
    """
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(*shape, **options)


def render_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG at 100 dpi."""
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
