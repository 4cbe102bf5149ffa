"""Keep one visit per presumed patient of the ed table, split 70:30 into NAME.train.parquet and NAME.test.parquet.

python benchmarks/first_visits.py ED NAME

The table has no patient key, but its source lists a patient's visits together. A row therefore counts as a repeat visit
if the preceding row, ordered by `source_row`, is nearby and has the same demographics and a similar age.
"""

import sys

import numpy as np
import pandas as pd

DEMOGRAPHIC_COLUMNS = ["gender", "race", "ethnicity", "lang", "religion"]
MAX_AGE_DIFFERENCE_YEARS = 4
MAX_ROW_DISTANCE = 100
TRAIN_FRACTION = 0.7


def main() -> None:
    input_path, output_prefix = sys.argv[1:]
    visits = pd.read_parquet(input_path).sort_values("source_row")
    demographic_groups = visits.groupby(DEMOGRAPHIC_COLUMNS, dropna=False, observed=True).ngroup()
    is_repeat_visit = (
        demographic_groups.diff().eq(0)
        & visits["age"].diff().abs().le(MAX_AGE_DIFFERENCE_YEARS)
        & visits["source_row"].diff().le(MAX_ROW_DISTANCE)
    )
    first_visits = visits[~is_repeat_visit].drop(columns="source_row")
    shuffled_indices = np.random.default_rng(0).permutation(len(first_visits))
    train_indices, test_indices = np.split(shuffled_indices, [round(TRAIN_FRACTION * len(first_visits))])
    for split_name, row_indices in {"train": train_indices, "test": test_indices}.items():
        first_visits.iloc[row_indices].to_parquet(f"{output_prefix}.{split_name}.parquet", index=False)
    print(f"Kept {len(first_visits):,} of {len(visits):,} rows.")


if __name__ == "__main__":
    main()
