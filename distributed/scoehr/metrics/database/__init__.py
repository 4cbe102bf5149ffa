"""Metrics of a synthetic database. They reduce it to single tables, to which the other metrics apply."""
