"""Convert the child tables of a database to sequences of steps, and their summaries to columns of the parent."""
