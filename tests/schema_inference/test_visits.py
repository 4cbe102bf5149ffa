"""Tests of the inference of visit order and of constraints between visits."""

import numpy as np
import pandas as pd
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.config.privacy import PrivacyConfig
from scoehr.config.root import Config
from scoehr.datasets.simulated import simulate_clinic_visits, simulate_emergency_visits
from scoehr.io.dataframes import convert_arrow_to_frame, convert_frame_to_arrow
from scoehr.preprocessing.dataset import TrainingSet
from scoehr.preprocessing.prepare import prepare_table
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.infer import infer_schema

CLINIC_VISITS = simulate_clinic_visits(400)
UNDATED_VISITS = CLINIC_VISITS.drop(columns=["admitted", "discharged"])


def infer_frame_schema(frame, schema_yaml=""):
    return infer_schema(convert_frame_to_arrow(frame), Schema.from_yaml(schema_yaml, "schema.yaml"))


def build_training_set(frame, schema_yaml="", model_sequences=True, **privacy):
    return TrainingSet.from_table(
        convert_frame_to_arrow(frame),
        infer_frame_schema(frame, schema_yaml),
        PrivacyConfig(**privacy),
        0,
        model_sequences,
    )


def test_visit_spec_is_independent_of_row_order():
    visit_spec = infer_frame_schema(CLINIC_VISITS.sample(frac=1, random_state=0)).visits
    assert (visit_spec.order, visit_spec.after, visit_spec.fixed) == ("admitted", ["discharged"], ["sex"])
    assert (visit_spec.rising, visit_spec.last) == (["age", "stage"], {"outcome": ["died"]})


def test_time_of_day_does_not_define_order():
    minutes = np.random.default_rng(0).integers(1440, size=len(UNDATED_VISITS))
    frame = UNDATED_VISITS.assign(admit_time=[f"{minute // 60:02}:{minute % 60:02}:00" for minute in minutes])
    schema = infer_frame_schema(frame)
    assert schema.columns["admit_time"].is_time_of_day
    assert schema.visits == infer_frame_schema(UNDATED_VISITS).visits


@pytest.mark.parametrize("format_visit", [lambda index: index + 1, lambda index: "V" + (index + 1).astype(str)])
def test_visit_column_defines_order(format_visit):
    frame = UNDATED_VISITS.assign(visit=format_visit(UNDATED_VISITS.groupby("patient_id").cumcount())).sample(
        frac=1, random_state=0
    )
    visit_spec = infer_frame_schema(frame).visits
    assert (visit_spec.order, visit_spec.event) == ("visit", ["visit"])
    assert "stage" in visit_spec.rising


def test_identifier_defines_order_unless_ages_decrease():
    sequential_ids = UNDATED_VISITS.assign(encounter_id=500_000 + np.arange(len(UNDATED_VISITS)))
    assert infer_frame_schema(sequential_ids.sample(frac=1, random_state=0)).visits.order == "encounter_id"
    shuffled_ids = sequential_ids.assign(encounter_id=np.random.default_rng(0).permutation(sequential_ids.encounter_id))
    assert infer_frame_schema(shuffled_ids).visits.order is None


def test_declared_fields_are_kept_through_yaml():
    schema = infer_frame_schema(CLINIC_VISITS, "visits: {fixed: [], order: discharged}")
    assert (schema.visits.order, schema.visits.fixed, schema.visits.rising) == ("discharged", [], ["age", "stage"])
    assert infer_frame_schema(CLINIC_VISITS, schema.to_yaml(exclude_none=True)).visits == schema.visits


def test_dropped_order_column_is_inferred_again():
    _, schema = prepare_table(
        convert_frame_to_arrow(CLINIC_VISITS), infer_frame_schema(CLINIC_VISITS), Config(drop=["admitted", "sex"])
    )
    assert schema.visits.order == "discharged"


@pytest.mark.parametrize(
    ("schema_yaml", "message"),
    [
        ("visits: {order: admited}", "Did you mean 'admitted'"),
        ("visits: {rising: [diagnoses]}", "cannot use 'diagnoses'"),
        ("visits: {after: [age]}", "takes dates"),
        ("patient_key: null\nvisits: {order: admitted}", "no patient key"),
    ],
)
def test_invalid_visit_spec_raises(schema_yaml, message):
    with pytest.raises(ScoehrError, match=message):
        infer_frame_schema(CLINIC_VISITS, schema_yaml)


def test_single_visit_table_has_no_sequence_statistics():
    training_set = build_training_set(simulate_emergency_visits(300))
    assert training_set.codec.sequence_statistics is None and training_set.codec.table_schema.visits is None
    assert set(training_set.train_arrays) == {"tokens", "quantiles"}


@pytest.mark.parametrize(
    ("frame", "options", "reason"),
    [
        (CLINIC_VISITS, {"schema_yaml": "visits: false"}, "visits: false"),
        (CLINIC_VISITS, {"model_sequences": False}, "default preset"),
        (
            CLINIC_VISITS[~CLINIC_VISITS.patient_id.duplicated() | (CLINIC_VISITS.patient_id < 100_010)],
            {},
            "too few patients have several visits",
        ),
    ],
)
def test_independent_row_generation_is_reported_with_reason(frame, options, reason):
    training_set = build_training_set(frame, **options)
    assert training_set.codec.sequence_statistics is None
    assert any("independently" in note and reason in note for note in training_set.notes)


def test_longest_sequence_is_truncated_to_kth_longest():
    frame = UNDATED_VISITS.groupby("patient_id").head(4)
    frame = pd.concat([frame, frame.head(1).loc[[0] * 15].assign(patient_id=7)], ignore_index=True)
    training_set = build_training_set(frame)
    max_visit = max(arrays["visit"].max() for arrays in (training_set.train_arrays, training_set.validation_arrays))
    assert training_set.codec.sequence_statistics.max_visit_count == max_visit == 4
    assert build_training_set(frame, clip_extremes=False).codec.sequence_statistics.max_visit_count == 15


def test_rare_terminal_value_is_not_stored():
    frame = CLINIC_VISITS.copy()
    frame.loc[frame.index[frame.outcome == "died"][:2], "outcome"] = "died in theatre"
    assert "died in theatre" in infer_frame_schema(frame).visits.last["outcome"]
    assert "theatre" not in build_training_set(frame).codec.model_dump_json()


def test_one_row_per_patient_keeps_earliest_visit():
    table, _ = prepare_table(convert_frame_to_arrow(CLINIC_VISITS[::-1]), None, Config(one_row_per_patient=True))
    expected = CLINIC_VISITS.groupby("patient_id").admitted.min().to_dict()
    assert convert_arrow_to_frame(table).set_index("patient_id").admitted.to_dict() == expected
