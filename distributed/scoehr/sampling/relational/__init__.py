"""Sample a database: the root table, and then the steps of each child table."""
