"""The TensorBoard tab and the report: the same pages of Plotly figures, drawn from records without torch."""
