"""Measure the CPU seconds to write a table, read it and infer its schema, at several multiples of its row count.

python benchmarks/tables.py DATA [--times 1 10] [--formats .parquet .csv .csv.gz]
"""

import argparse
import tempfile
import time
from pathlib import Path

from scoehr.io.files import read_table, write_table
from scoehr.schema_inference.infer import infer_schema


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--formats", nargs="+", default=[".parquet", ".csv", ".csv.gz"])
    arguments = parser.parse_args()
    source_table = read_table(arguments.data)
    print("| Format | Rows | Write | Read | Infer |\n|---|--:|--:|--:|--:|")
    for suffix in arguments.formats:
        for repeat_count in arguments.times:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory) / f"table{suffix}"
                start_time = time.process_time()
                write_table([source_table] * repeat_count, path)
                write_end_time = time.process_time()
                table = read_table(path)
                read_end_time = time.process_time()
                infer_schema(table)
                durations = (
                    write_end_time - start_time,
                    read_end_time - write_end_time,
                    time.process_time() - read_end_time,
                )
            print(f"| `{suffix}` | {len(table):,} |", *(f"{duration:.1f} |" for duration in durations), flush=True)
            del table


if __name__ == "__main__":
    main()
