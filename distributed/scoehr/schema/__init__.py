"""The schema of a table: column types, constraints, patient key and visit structure."""
