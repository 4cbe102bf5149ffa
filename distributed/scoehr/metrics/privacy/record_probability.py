"""Estimate how likely a record is to recur by chance."""

import numpy as np

from scoehr.common.missing_values import is_blank_label
from scoehr.metrics.data.encoded_table import EncodedTable


def compute_log_probabilities(table: EncodedTable) -> np.ndarray:
    """Return the log probability of the non-blank cells in each row of `table`, under the product of the marginals.

    Blank cells are excluded: they occur in whole blocks, and would make a nearly empty row look improbable.
    """
    log_probabilities = np.zeros(len(table))
    for index, column in enumerate(table.columns):
        blank_codes = [code for label, code in column.code_by_label.items() if is_blank_label(label)]
        cells = table.codes[index].astype(float)
        if index in table.scaled_values:
            # The offset separates label codes from scaled numbers.
            cells = np.where(np.isnan(table.scaled_values[index]), 2 + cells, table.scaled_values[index])
        _, inverse, counts = np.unique(cells, return_inverse=True, return_counts=True)
        log_probabilities += np.where(np.isin(table.codes[index], blank_codes), 0, np.log(counts / len(table))[inverse])
    return log_probabilities
