"""Infer the keys that link the tables of a database, and the structure of each table in time."""
