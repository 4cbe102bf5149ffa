"""Presentation of the metrics: the terminal summary, figures, the HTML report and the comparison table."""
