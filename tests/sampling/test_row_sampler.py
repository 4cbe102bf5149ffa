"""Request descriptions identify a request, and samplers generate only the requested chunks."""

import json
import pickle

import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.common.seeding import SeedSequence
from scoehr.datasets.simulated import simulate_clinic_visits
from scoehr.sampling.factory import create_imputation_sampler, create_sampler
from tiny import TINY


def build_sampler(synthesizer, rows=None, data=None, **options):
    factory, argument = (create_sampler, rows) if data is None else (create_imputation_sampler, data)
    return factory(synthesizer.artifact, synthesizer.config, argument, options, SeedSequence(None), lambda _: None)


def serialize_request(sampler):
    return json.dumps(sampler.describe_request(), allow_nan=False)


def assert_descriptions_identify_requests(synthesizer, requests):
    descriptions = set()
    for request in requests:
        description = serialize_request(build_sampler(synthesizer, **request))
        other_seed_sampler = pickle.loads(pickle.dumps(build_sampler(synthesizer, **request)))
        assert serialize_request(other_seed_sampler) == description
        descriptions.add(description)
    assert len(descriptions) == len(requests)


def test_row_request_descriptions_are_stable_and_distinct(undertrained_synthesizer):
    table = pd.DataFrame({"age": [40, None], "sex": [None, "F"]})
    requests = [
        {"rows": 2},
        {"rows": 3},
        {"rows": 2, "where": "age>=65"},
        {"rows": 2, "where": "codes has I50*"},
        {"rows": 2, "balance": "sex=F:1,M:1"},
        {"rows": 2, "balance": "sex=F:1,M:3"},
        {"given": table},
        {"data": table},
        {"data": table.assign(age=[41, None])},
        {"data": table, "columns": ["age"]},
        {"data": table, "best_guess": True},
    ]
    assert_descriptions_identify_requests(undertrained_synthesizer, requests)


def test_patient_request_descriptions_are_stable_and_distinct():
    synthesizer = Synthesizer(TINY, quiet=True).fit(simulate_clinic_visits(200)[["patient_id", "sex", "stage"]])
    requests = [{"rows": 9}, {"patients": 9}, {"rows": 9, "one_row_per_patient": True}, {"rows": 9, "where": "sex=F"}]
    assert_descriptions_identify_requests(synthesizer, requests)


def test_conditions_with_equal_text_have_distinct_descriptions():
    synthesizer = Synthesizer(TINY, quiet=True).fit(pd.DataFrame({"site": ["A", "B", "A,B"] * 50}))
    requests = [{"rows": 5, "where": {"site": ["A", "B"]}}, {"rows": 5, "where": "site=A,B"}]
    assert_descriptions_identify_requests(synthesizer, requests)


@pytest.mark.parametrize("format_sampler", [serialize_request, lambda sampler: repr(sampler.partial_table)])
def test_descriptions_contain_no_input_values(undertrained_synthesizer, format_sampler):
    sampler = build_sampler(undertrained_synthesizer, given=pd.DataFrame({"site": ["Confidential"]}))
    assert "Confidential" not in format_sampler(sampler)


def test_empty_chunk_range_yields_no_chunks(undertrained_synthesizer):
    assert list(build_sampler(undertrained_synthesizer, rows=5).sample_chunks_locally(range(0))) == []
