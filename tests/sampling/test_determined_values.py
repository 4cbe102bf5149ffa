"""First-visit constants and columns that continue the previous visit: inference, generation and metrics."""

import numpy as np
import pandas as pd
import pytest
from tests.tiny import TINY

from scoehr import Synthesizer, evaluate
from scoehr.common.errors import ScoehrError
from scoehr.io.loading import ReadOptions
from scoehr.schema.visit_spec import Continuation, VisitSpec
from scoehr.workflows.inspect import inspect_table

WARDS = ["AMU", "ICU", "HDU", "Surgery", "Rehab"]


def simulate_intervals(gap=0, max_follow_up=700):
    rng = np.random.default_rng(0)
    rows = []
    for patient_id in range(1000, 1200):
        start = 0
        arm = rng.choice(["active", "placebo"])
        follow_up = min(rng.integers(200, 700), max_follow_up)
        while start < follow_up:
            stop = start + 1 + int(rng.exponential(160))
            rows.append((patient_id, arm, start, min(stop, follow_up), int(stop + gap < follow_up)))
            start = stop + gap
    return pd.DataFrame(rows, columns=["patient_id", "arm", "tstart", "tstop", "infection"])


def simulate_transfers(gap_days=0):
    rng = np.random.default_rng(0)
    rows = []
    for patient_id in range(1000, 1200):
        ward = "ED"
        date_in = pd.Timestamp("2021-01-01") + pd.Timedelta(days=rng.integers(700))
        for remaining_count in range(rng.integers(2, 6), 0, -1):
            date_out = date_in + pd.Timedelta(days=rng.integers(1, 30))
            next_ward = rng.choice([other for other in WARDS if other != ward]) if remaining_count > 1 else "Home"
            rows.append((patient_id, ward, next_ward, date_in, date_out))
            ward = next_ward
            date_in = date_out + pd.Timedelta(days=gap_days)
    return pd.DataFrame(rows, columns=["patient_id", "ward", "next_ward", "date_in", "date_out"])


def simulate_laboratory_visits():
    rng = np.random.default_rng(0)
    rows = []
    for patient_id in range(1000, 1200):
        gaps = rng.integers(1, 40, rng.integers(1, 7)) / 10
        for elapsed in np.cumsum([0, *gaps]).round(1):
            rows.append((patient_id, elapsed, round(rng.normal(4, 1), 1), rng.choice(WARDS)))
    return pd.DataFrame(rows, columns=["patient_id", "elapsed", "albumin", "ward"])


def infer_visits(table, visits=None):
    schema = {"patient_key": "patient_id", "visits": visits}
    return inspect_table(table, schema, ReadOptions()).schema.visits


def get_previous_values(table, name):
    return table.groupby("patient_id")[name].shift().dropna()


@pytest.mark.parametrize("gap", [0, 1])
def test_intervals_are_inferred_from_shuffled_rows_with_exceptions(gap):
    real = simulate_intervals(gap)
    real.loc[real.index[real.tstart > 0][::80], "tstart"] -= 1
    visits = infer_visits(real.sample(frac=1, random_state=0))

    assert visits.order == "tstart"
    assert visits.first == {"tstart": 0}
    assert visits.continues == {"tstart": Continuation(previous="tstop", plus=gap)}
    assert "at the first visit, tstart is 0" in visits.format_description_lines()


def test_intervals_with_delayed_entry_are_ordered_by_their_continuity():
    real = simulate_intervals()
    real[["tstart", "tstop"]] = real[["tstart", "tstop"]].add(real.patient_id % 97, axis=0)
    visits = infer_visits(real.sample(frac=1, random_state=0))

    assert (visits.order, visits.first, list(visits.continues)) == ("tstart", {}, ["tstart"])


def test_copies_counters_and_rare_outcomes_are_not_determined_values():
    real = simulate_laboratory_visits()
    visit_indices = real.groupby("patient_id").cumcount()
    real["albumin_copy"] = real.albumin
    real["counter"] = visit_indices + real.patient_id % 7
    real["shifted_counter"] = real.counter + 3
    real["relapse"] = (np.random.default_rng(1).random(len(real)) < np.where(visit_indices, 0.3, 0.02)).astype(int)
    real["baseline_flag"] = (real.patient_id % 50 == 0).astype(int).where(visit_indices == 0)
    visits = infer_visits(real)

    assert visits.first == {"elapsed": 0}
    assert visits.continues == {}


def test_countdown_is_not_the_visit_order():
    real = simulate_laboratory_visits()
    real["elapsed"] = (real.groupby("patient_id").elapsed.transform("max") - real.elapsed).round(1)

    assert infer_visits(real).order is None


@pytest.mark.parametrize(("gap", "max_follow_up"), [(0, 700), (1, 400)])
def test_generated_intervals_are_contiguous(gap, max_follow_up, tmp_path):
    Synthesizer(TINY, quiet=True).fit(simulate_intervals(gap, max_follow_up)).save(tmp_path / "model")
    synthesizer = Synthesizer.load(tmp_path / "model")

    for where in (None, "arm=active", "tstop>100"):
        synthetic = synthesizer.sample(patients=150, seed=0, where=where)
        previous_stops = get_previous_values(synthetic, "tstop")
        assert len(previous_stops) > 50
        assert (synthetic.tstart[previous_stops.index] == previous_stops + gap).all()
        assert (synthetic.groupby("patient_id").tstart.first() == 0).all()
        assert (synthetic.tstop > synthetic.tstart).all()
        assert synthetic.tstop.max() <= max_follow_up
        if max_follow_up == 400:
            assert (synthetic.tstop == 400).sum() > 20


@pytest.mark.parametrize("has_schedule", [False, True])
def test_intervals_with_few_values_keep_their_lengths_or_schedule(has_schedule):
    rng = np.random.default_rng(0)
    rows = []
    for patient_id in range(1000, 1200):
        months = [0, 1, 6, 12, 24] if has_schedule else np.cumsum([0, *rng.choice([3, 6], 4)])
        rows += [(patient_id, months[index], months[index + 1]) for index in range(rng.integers(1, 5))]
    real = pd.DataFrame(rows, columns=["patient_id", "tstart", "tstop"])
    synthetic = Synthesizer(TINY, quiet=True).fit(real).sample(patients=200, seed=0)
    previous_stops = get_previous_values(synthetic, "tstop")

    assert len(previous_stops) > 50
    assert (synthetic.tstart[previous_stops.index] == previous_stops).all()
    assert set(synthetic.tstop) <= set(real.tstop)
    assert set(synthetic.tstop - synthetic.tstart) <= set(real.tstop - real.tstart)


@pytest.mark.parametrize("gap_days", [0, 1])
def test_generated_transfers_are_contiguous_and_end_at_home(gap_days):
    synthetic = Synthesizer(TINY, quiet=True).fit(simulate_transfers(gap_days)).sample(patients=200, seed=0)
    previous_wards = get_previous_values(synthetic, "next_ward")
    later_visits = synthetic.loc[previous_wards.index]

    assert len(later_visits) > 100
    assert (later_visits.ward == previous_wards).all()
    assert ((later_visits.date_in - get_previous_values(synthetic, "date_out")).dt.days == gap_days).all()
    assert (synthetic.date_out >= synthetic.date_in).all()
    assert (synthetic.groupby("patient_id").ward.first() == "ED").all()
    assert (synthetic.groupby("patient_id").next_ward.last() == "Home").all()


@pytest.mark.parametrize("kinds", [("category", "count"), ("count", "category")])
def test_integer_codes_continue_between_a_category_and_a_count(kinds):
    real = simulate_transfers()
    code_by_ward = {ward: code for code, ward in enumerate(["ED", *WARDS, "Home"])}
    real = real.assign(ward=real.ward.map(code_by_ward), next_ward=real.next_ward.map(code_by_ward))
    schema = {"columns": {"ward": {"kind": kinds[0]}, "next_ward": {"kind": kinds[1]}}}
    synthetic = Synthesizer(TINY, quiet=True).fit(real, schema=schema).sample(patients=200, seed=0)
    previous_wards = get_previous_values(synthetic, "next_ward")

    assert len(previous_wards) > 100
    assert (synthetic.ward[previous_wards.index] == previous_wards).all()


@pytest.mark.parametrize("as_dates", [False, True])
def test_generated_times_start_at_the_constant_and_increase(as_dates):
    real = simulate_laboratory_visits().sample(frac=1, random_state=0)
    start = pd.Timestamp("2021-03-01") if as_dates else 0
    if as_dates:
        real["elapsed"] = start + pd.to_timedelta((10 * real.elapsed).round(), unit="D")
    synthetic = Synthesizer(TINY, quiet=True).fit(real).sample(patients=200, seed=0)
    previous_times = get_previous_values(synthetic, "elapsed")

    assert (synthetic.groupby("patient_id").elapsed.first() == start).all()
    assert len(previous_times) > 100
    assert (synthetic.elapsed[previous_times.index] > previous_times).all()


@pytest.mark.parametrize(
    ("visits", "message"),
    [
        ({"first": {"tstart": 7}}, r"`visits.first` entry for 'tstart' fails"),
        ({"continues": {"tstop": "tstart"}}, r"`visits.continues` entry for 'tstop' fails"),
        ({"continues": {"tstart": "arm"}}, "entry for 'tstart' fails"),
        ({"continues": {"tstart": "absent"}}, "absent"),
    ],
)
def test_invalid_declaration_is_refused(visits, message):
    with pytest.raises(ScoehrError, match=message):
        Synthesizer(TINY, quiet=True).fit(simulate_intervals(), schema={"visits": visits})


def test_offset_of_fewer_than_k_patients_is_not_stored():
    real = simulate_laboratory_visits()
    real["dose_after"] = real.albumin.where(real.patient_id < 1003)
    real["dose_before"] = real.groupby("patient_id").dose_after.shift() + 17
    schema = {
        "columns": {"dose_before": {"kind": "continuous"}, "dose_after": {"kind": "continuous"}},
        "visits": {"continues": {"dose_before": {"previous": "dose_after", "plus": 17}}},
    }

    assert Synthesizer(TINY, quiet=True).fit(real, schema=schema).schema.visits.continues == {}


def test_metrics_report_violation_rates():
    real = simulate_intervals()
    synthetic = real.assign(tstart=real.tstart + (real.patient_id % 4 == 0))
    is_later_visit = real.patient_id.duplicated()
    is_train = real.patient_id < 1140
    result = evaluate(synthetic, train=real[is_train], holdout=real[~is_train], privacy_tests=False)
    entries = {entry["title"]: entry for entry in result.metrics["histories"]}
    first_entry = entries["First visits without the starting value: tstart"]
    continuity_entry = entries["Does not continue the previous tstop: tstart"]

    assert first_entry["synthetic"]["value"] == pytest.approx(0.25)
    expected_rate = (synthetic.tstart != real.tstart)[is_later_visit].mean()
    assert continuity_entry["synthetic"]["value"] == pytest.approx(expected_rate, abs=1e-5)
    assert first_entry["real"]["value"] == continuity_entry["real"]["value"] == 0


def test_dropping_a_source_column_drops_its_continuation():
    visits = VisitSpec.model_validate({"first": {"tstart": 0}, "continues": {"tstart": "tstop"}})

    assert visits.drop_columns(["tstop"]).continues == {}
    assert visits.drop_columns(["arm"]) == visits
