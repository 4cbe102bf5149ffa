"""Patient counts do not depend on the range or the type of the patient IDs."""

import numpy as np
import pytest

from scoehr.schema.patient_groups import count_distinct_patients


@pytest.mark.parametrize("first_id", [0, -5, 10**15, 0.5])
@pytest.mark.parametrize(("id_offsets", "expected"), [([0, 1, 2], [2, 1]), ([0, 0, 0], [1, 1])])
def test_patient_counts_are_independent_of_id_range(first_id, id_offsets, expected):
    assert count_distinct_patients(np.array([0, 0, 1]), first_id + np.array(id_offsets), 2).tolist() == expected
