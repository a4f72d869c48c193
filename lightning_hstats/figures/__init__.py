"""Figures as data. `plotly_figure` draws them for a browser and `static` as files; no drawing library loads here."""

from lightning_hstats.figures.parts import Axis, Figure, Guide, Heatmap, Line, Panel

__all__ = ["Axis", "Figure", "Guide", "Heatmap", "Line", "Panel"]
