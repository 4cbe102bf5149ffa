"""Table input and output: one module per file format family, and the parsing steps that they share.

The entry points are `loading.load_table` for reading and `files.write_table` for writing.
"""
