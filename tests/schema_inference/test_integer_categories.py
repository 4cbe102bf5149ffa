"""Small integers that look like category codes are a count if a measurement repeats them."""

import numpy as np
import pyarrow as pa
import pytest

from scoehr import Config
from scoehr.preprocessing.prepare import prepare_table


@pytest.mark.parametrize(("is_copy", "expected_kind"), [(True, "count"), (False, "category")])
def test_score_beside_its_imputed_copy_is_a_count(is_copy, expected_kind):
    rng = np.random.default_rng(0)
    scores = rng.choice(5, 2000, p=[0.4, 0.15, 0.03, 0.12, 0.3]).astype(float)
    is_missing = rng.random(2000) < 0.3
    imputed = np.where(is_missing, rng.normal(2, 0.4, 2000).round(2), scores if is_copy else rng.permutation(scores))
    table = pa.table({"adl": pa.array(scores, mask=is_missing), "adl_imputed": imputed})
    _, schema = prepare_table(table, None, Config())
    assert schema.columns["adl"].kind == expected_kind
    assert any(rule.rule == "equal" for rule in schema.rules) == is_copy
