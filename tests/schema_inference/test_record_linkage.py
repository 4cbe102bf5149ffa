"""Tests of grouping rows by patient, with any key name and without a key."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Config, Synthesizer, evaluate
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.context import EvaluationContext
from scoehr.preprocessing.prepare import load_and_prepare_table
from tiny import TINY

PATIENT_COUNT = 200
rng = np.random.default_rng(0)
PATIENT_IDS = np.repeat(np.arange(PATIENT_COUNT), rng.integers(1, 12, PATIENT_COUNT))
ROW_COUNT = len(PATIENT_IDS)
IS_FIRST_ROW = ~pd.Series(PATIENT_IDS).duplicated().to_numpy()


def expand_to_rows(values):
    return np.asarray(values)[PATIENT_IDS]


def generate_words(word_count, seed):
    letters = np.random.default_rng(seed).choice(list("bcdfgklmnprstvz"), (word_count, 8))
    return ["".join(row[: 5 + index % 4]).title() for index, row in enumerate(letters)]


VISITS = pd.DataFrame(
    {"status": expand_to_rows(rng.choice(["pos", "neg"], PATIENT_COUNT)), "sbp": rng.normal(130, 15, ROW_COUNT).round()}
)
SEX = expand_to_rows(rng.choice(["F", "M"], PATIENT_COUNT))
INSURANCE_NUMBER = expand_to_rows([f"{index % 9}QX-{index % 7}Z{index:03}" for index in range(PATIENT_COUNT)])
PATIENT_KEY = pd.Series(PATIENT_IDS + 1, dtype="Int64")


def group_rows(frame, schema=None, **config_options):
    table, schema = load_and_prepare_table(frame, schema, Config(**config_options))
    return schema.compute_patient_ids(table), schema


def assert_same_grouping(inferred_ids, expected):
    np.testing.assert_array_equal(pd.factorize(inferred_ids)[0], pd.factorize(expected)[0])


@pytest.mark.parametrize(
    "values",
    [
        INSURANCE_NUMBER,
        PATIENT_IDS + 1,
        expand_to_rows(rng.choice(np.arange(10_000, 99_999), PATIENT_COUNT, replace=False)),
        expand_to_rows([f"{100 + index}-45-6789" for index in range(PATIENT_COUNT)]),
        expand_to_rows([f"Via Verdi {index}" for index in range(PATIENT_COUNT)]),
        expand_to_rows(generate_words(PATIENT_COUNT, 1)),
    ],
    ids=["insurance number", "serial number", "five digits", "ssn", "address", "unlisted surname"],
)
def test_patient_key_is_found_under_any_name(values):
    frame = VISITS.assign(record_id=np.arange(ROW_COUNT), spalte=values)
    inferred_ids, schema = group_rows(frame)
    assert_same_grouping(inferred_ids, PATIENT_IDS)
    assert schema.patient_key == "spalte"
    assert "spalte" in schema.unmodeled_columns
    permutation = rng.permutation(ROW_COUNT)
    assert_same_grouping(group_rows(frame.iloc[permutation])[0], PATIENT_IDS[permutation])


@pytest.mark.parametrize(
    ("frame", "config_options"),
    [
        (VISITS.assign(patient_id=PATIENT_KEY), {"drop": ["patient_id"]}),
        (VISITS.set_index(PATIENT_KEY.rename("patient_id")), {}),
        (VISITS.set_index(PATIENT_KEY), {}),
        (VISITS.set_index([PATIENT_KEY.rename("akte"), pd.RangeIndex(ROW_COUNT)]), {}),
    ],
    ids=["dropped", "index", "unnamed index", "MultiIndex"],
)
def test_key_excluded_from_output_still_groups_rows(frame, config_options):
    inferred_ids, schema = group_rows(frame, **config_options)
    assert_same_grouping(inferred_ids, PATIENT_IDS)
    assert (schema.patient_key, list(schema.columns)) == (None, ["status", "sbp"])


def test_declared_key_can_be_dropped():
    inferred_ids, schema = group_rows(VISITS.assign(x=PATIENT_KEY), {"patient_key": "x"}, drop=["x"])
    assert_same_grouping(inferred_ids, PATIENT_IDS)
    assert schema.patient_key is None


@pytest.mark.parametrize("name", ["patient_id", "akte"])
def test_first_row_key_is_forward_filled(name):
    inferred_ids, schema = group_rows(VISITS.assign(**{name: PATIENT_KEY.where(IS_FIRST_ROW)}))
    assert_same_grouping(inferred_ids, PATIENT_IDS)
    assert schema.patient_key == name


def test_links_are_merged_transitively():
    has_second_chart = (PATIENT_IDS % 10 == 0) & ~IS_FIRST_ROW
    chart = (PATIENT_KEY + 1000 * has_second_chart).mask(PATIENT_IDS % 10 == 1)
    inferred_ids, schema = group_rows(VISITS.assign(patient_id=chart, policy=INSURANCE_NUMBER))
    assert_same_grouping(inferred_ids, PATIENT_IDS)
    assert (schema.patient_key, schema.columns["policy"].kind) == ("patient_id", "identifier")


def test_placeholder_key_links_no_rows():
    ssn = expand_to_rows([f"{100 + index}-45-6789" if index % 8 else "000-00-0000" for index in range(PATIENT_COUNT)])
    assert_same_grouping(group_rows(VISITS.assign(mrn=PATIENT_KEY, ssn=ssn))[0], PATIENT_IDS)


@pytest.mark.parametrize(("site", "subject"), [("site", "subject_id"), ("zentrum", "proband")])
def test_site_scoped_numbers_form_composite_key(site, subject):
    frame = VISITS.assign(**{site: np.array(list("ABCDE"))[PATIENT_IDS // 40], subject: PATIENT_IDS % 40 + 1}, sex=SEX)
    inferred_ids, schema = group_rows(frame)
    assert_same_grouping(inferred_ids, PATIENT_IDS)
    assert schema.key_columns == [subject, site]


def test_site_scoped_unique_numbers_are_distinct_patients():
    row_indices = np.arange(400)
    frame = pd.DataFrame(
        {"site": row_indices // 80, "subject_id": row_indices % 80, "sex": rng.choice(["F", "M"], 400)}
    )
    assert_same_grouping(group_rows(frame)[0], row_indices)


def test_multi_patient_group_column_is_not_key():
    row_indices = np.arange(600)
    matched_sex = rng.choice(["F", "M"], 150)[row_indices // 4]
    frame = pd.DataFrame(
        {"STUDYID": row_indices % 24, "id": row_indices + 1, "x": row_indices // 4 * 4 + 1, "sex": matched_sex}
    )
    frame["name"] = [word if index % 50 == 0 else None for index, word in enumerate(generate_words(600, 2))]
    inferred_ids, schema = group_rows(frame)
    assert_same_grouping(inferred_ids, row_indices)
    assert schema.patient_key == "id"


@pytest.mark.parametrize("other_columns", [["sex"], ["patient_id"], []])
def test_vocabulary_determining_another_column_stays_categorical(other_columns):
    frequencies = 1 / np.arange(1, 151) if not other_columns else np.ones(150)
    drug = rng.choice(150, ROW_COUNT, p=frequencies / frequencies.sum())
    frame = pd.DataFrame({"sex": rng.choice(["F", "M"], ROW_COUNT), "patient_id": PATIENT_KEY})[other_columns].assign(
        wirkstoff=np.array(generate_words(150, 3))[drug],
        klasse=rng.choice(list("abcdef"), 150)[drug],
        sbp=VISITS["sbp"],
    )
    inferred_ids, schema = group_rows(frame)
    assert_same_grouping(inferred_ids, PATIENT_IDS if "patient_id" in frame else np.arange(ROW_COUNT))
    assert schema.columns["wirkstoff"].kind == "category"


def simulate_attributes(patient_ids):
    patient_count = patient_ids.max() + 1
    attributes = {
        "sex": rng.choice(["F", "M"], patient_count),
        "jahrgang": rng.integers(1930, 2005, patient_count),
        "blood": rng.choice(["A", "B", "AB", "O"], patient_count),
        "town": rng.choice([f"district {letter}" for letter in "abcdefghijkl"], patient_count),
        "cm": rng.normal(170, 10, patient_count).round(),
    }
    visit_columns = {
        "sbp": rng.normal(130, 15, len(patient_ids)).round(),
        "ward": rng.choice(list("VWXYZ"), len(patient_ids)),
    }
    return pd.DataFrame({name: values[patient_ids] for name, values in attributes.items()} | visit_columns)


@pytest.mark.parametrize("patient_count", [200, 3000])
@pytest.mark.parametrize("dropped_columns", [[], ["sex"]])
def test_rare_attribute_combinations_link_rows_without_key(patient_count, dropped_columns):
    patient_ids = rng.permutation(np.repeat(np.arange(patient_count), rng.integers(1, 9, patient_count)))
    inferred_ids, schema = group_rows(simulate_attributes(patient_ids).drop(columns=dropped_columns))
    assert schema.patient_key is None
    assert not schema.unmodeled_columns
    assert (pd.Series(inferred_ids).groupby(patient_ids).nunique() == 1).mean() > 0.95
    assert len(set(inferred_ids)) > 0.95 * patient_count


@pytest.mark.parametrize("row_count", [100, 3000])
@pytest.mark.parametrize("dropped_columns", [[], ["sex"]])
def test_distinct_patients_are_not_merged(row_count, dropped_columns):
    row_indices = np.arange(row_count)
    assert_same_grouping(group_rows(simulate_attributes(row_indices).drop(columns=dropped_columns))[0], row_indices)


def test_null_patient_key_disables_grouping():
    assert_same_grouping(group_rows(VISITS.assign(mrn=PATIENT_KEY), {"patient_key": None})[0], np.arange(ROW_COUNT))


def test_first_visit_follows_date_with_dropped_key():
    visit_dates = pd.Timestamp("2020-01-01") - pd.to_timedelta(np.arange(ROW_COUNT), "D")
    config = Config(drop=["mrn"], one_row_per_patient=True)
    table, _ = load_and_prepare_table(VISITS.assign(mrn=PATIENT_KEY, seen=visit_dates), None, config)
    assert table["seen"].to_pylist() == pd.Series(visit_dates).groupby(PATIENT_IDS).min().tolist()


def test_single_patient_value_is_suppressed_without_key():
    diagnosis = np.where(np.bincount(PATIENT_IDS).argmax() == PATIENT_IDS, "kuru", "influenza")
    synthesizer = Synthesizer(TINY, drop=["mrn"], quiet=True).fit(VISITS.assign(mrn=PATIENT_KEY, diagnosis=diagnosis))
    assert "kuru" not in synthesizer.artifact.metadata.model_dump_json()
    assert list(synthesizer.sample(10)) == ["status", "sbp", "diagnosis"]


def test_evaluation_groups_patients_by_index():
    frame = VISITS.set_index(PATIENT_KEY.rename("mrn"))
    context = EvaluationContext.from_data(
        PartitionedTable.from_data(VISITS), frame[PATIENT_IDS < 150], frame[PATIENT_IDS >= 150]
    )
    assert_same_grouping(np.concatenate([context.train.patient_ids, context.holdout.patient_ids]), PATIENT_IDS)


def test_pseudonyms_preserve_name_distribution(tmp_path):
    names = ["Nowak, Ewa", "Murphy, Sean", "Rossi, Luca"]
    frame = pd.DataFrame({"arzt": rng.choice(names, 900, p=[0.6, 0.3, 0.1]), "age": rng.integers(20, 90, 900)})
    synthesizer = Synthesizer(TINY, quiet=True).fit(frame[:600])
    synthesizer.save(tmp_path / "model")
    assert not any(b"Nowak" in path.read_bytes() for path in (tmp_path / "model").iterdir())
    synthetic = Synthesizer.load(tmp_path / "model").sample(3000, seed=0)
    frequencies = synthetic["arzt"].value_counts(normalize=True).to_dict()
    assert frequencies == pytest.approx({"arzt 01": 0.6, "arzt 02": 0.3, "arzt 03": 0.1}, abs=0.07)
    columns = evaluate(synthetic[:600], train=frame[:600], holdout=frame[600:]).metrics["columns"]
    assert "Nowak" not in str(columns)
    assert not any(column["unknown"] for column in columns)

    restored = Synthesizer(TINY, quiet=True).fit(frame, {"columns": {"arzt": {"kind": "category"}}})
    assert set(restored.sample(500)["arzt"]) == set(names)


def test_yale_ed_table_has_returning_patients(real_data):
    frame = pd.read_parquet(real_data / "yale_ed/yale_ed_59813.parquet").sort_values("source_row")[:15_000]
    source_row = frame.pop("source_row")
    inferred_ids, _ = group_rows(frame.reset_index(drop=True), {"find_rules": False})
    spans = source_row.groupby(inferred_ids).agg(["size", np.ptp]).query("size > 1")
    assert spans["size"].sum() > 0.2 * len(frame)
    assert (spans["ptp"] < 300).mean() > 0.95  # A patient's visits are adjacent in the source file.


def test_saved_model_schema_keeps_grouping_enabled(tmp_path):
    frame = VISITS.assign(mrn=PATIENT_KEY)
    Synthesizer(TINY, drop=["mrn"], quiet=True).fit(frame).save(tmp_path / "model")
    schema = Synthesizer.load(tmp_path / "model").schema
    (tmp_path / "schema.yaml").write_text(schema.to_yaml())
    for source in (schema, tmp_path / "schema.yaml"):
        assert_same_grouping(group_rows(frame, source, drop=["mrn"])[0], PATIENT_IDS)


SHORT_CODE = np.array([f"D{number}" for number in 1000 + np.random.default_rng(4).permutation(9000)[:PATIENT_COUNT]])


@pytest.mark.parametrize("has_attribute", [True, False])
def test_short_key_with_long_runs_is_found(has_attribute):
    patient_ids = np.repeat(np.arange(60), 70)
    frame = pd.DataFrame({"value": rng.normal(size=len(patient_ids)).round(2), "dossier": SHORT_CODE[patient_ids]})
    if has_attribute:
        frame["stage"] = rng.choice(["I", "II", "III"], 60)[patient_ids]
    inferred_ids, schema = group_rows(frame)
    assert_same_grouping(inferred_ids, patient_ids)
    assert schema.columns["dossier"].kind == "identifier"


def test_dropped_serial_number_links_without_evidence():
    assert_same_grouping(group_rows(VISITS[["sbp"]].assign(nummer=PATIENT_IDS + 1), drop=["nummer"])[0], PATIENT_IDS)


def test_maternal_key_is_found_despite_varying_sex():
    frame = VISITS.assign(card=SHORT_CODE[PATIENT_IDS], sex=rng.choice(["F", "M"], ROW_COUNT))
    assert_same_grouping(group_rows(frame)[0], PATIENT_IDS)


def test_increasing_age_does_not_contradict_key():
    frame = VISITS.assign(child=SHORT_CODE[PATIENT_IDS], age=pd.Series(PATIENT_IDS).groupby(PATIENT_IDS).cumcount())
    assert_same_grouping(group_rows(frame)[0], PATIENT_IDS)


def test_named_site_scoped_key_needs_no_attributes():
    frame = VISITS[["sbp"]].assign(site=np.array(list("ABCDE"))[PATIENT_IDS // 40], subject_id=PATIENT_IDS % 40 + 1)
    assert_same_grouping(group_rows(frame)[0], PATIENT_IDS)


def test_baseline_measurements_are_not_identifiers():
    frame = VISITS.assign(mrn=PATIENT_KEY, futime=expand_to_rows(rng.integers(1000, 5000, PATIENT_COUNT)))
    assert list(group_rows(frame)[1].unmodeled_columns) == ["mrn"]


def test_concatenated_frame_index_links_no_rows():
    frame = pd.concat([VISITS[["sbp"]][start : start + 300].reset_index(drop=True) for start in (0, 300, 600)])
    assert_same_grouping(group_rows(frame)[0], np.arange(900))


@pytest.mark.parametrize(("other_name", "expected_kind"), [("medication", "category"), ("x2", "pseudonym")])
def test_columns_with_same_labels_get_same_type(other_name, expected_kind):
    labels = ["Yasmin", "Camila", "Heather", "Diane", "Okk"] if other_name == "medication" else ["Okk", "Vey", "Zanu"]
    name = "x1" if other_name == "medication" else "surgeon"
    _, schema = group_rows(pd.DataFrame({name: rng.choice(labels, 300), other_name: rng.choice(labels, 300)}))
    assert {column.kind for column in schema.columns.values()} == {expected_kind}


def test_number_that_is_computed_from_others_does_not_link_rows():
    measurement_rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {"sbp": measurement_rng.normal(130, 18, 600), "dbp": measurement_rng.normal(80, 10, 600)}
    ).round()
    frame["map"] = ((frame.sbp + 2 * frame.dbp) / 3).round(1)
    assert_same_grouping(group_rows(frame)[0], np.arange(600))


def test_key_that_joins_a_birth_date_sex_and_initials_links_rows():
    birth_dates = pd.date_range("1940-01-01", periods=PATIENT_COUNT, freq="97D").strftime("%Y-%m-%d")
    initials = [word[:2].upper() for word in generate_words(PATIENT_COUNT, 1)]
    frame = pd.DataFrame({"born": expand_to_rows(birth_dates), "sex": SEX, "letters": expand_to_rows(initials)})
    frame["link"] = frame.born + frame.sex + frame.letters
    frame = frame.assign(sbp=VISITS.sbp).sample(frac=1, random_state=0)
    patient_ids, schema = group_rows(frame.reset_index(drop=True))
    assert_same_grouping(patient_ids, PATIENT_IDS[frame.index])
    assert schema.columns["link"].kind in ("identifier", "text")


def test_concatenation_with_an_unrelated_stable_attribute_links_rows():
    frame = VISITS.assign(arm=np.array(list("ABCD"))[PATIENT_IDS % 4], slot=PATIENT_IDS // 4 + 1)
    frame["link"] = frame.arm + "-" + frame.slot.astype(str)
    frame = frame.sample(frac=1, random_state=0)
    patient_ids, schema = group_rows(frame.reset_index(drop=True))
    assert_same_grouping(patient_ids, PATIENT_IDS[frame.index])
    assert schema.patient_key == "link"
