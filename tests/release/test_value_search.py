"""The scanner finds real values regardless of the schema, and ignores coincidences."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import yaml

from scoehr import Synthesizer
from scoehr.config.privacy import PrivacyConfig
from scoehr.evaluation import evaluate
from scoehr.io.files import write_table
from scoehr.release.column_values import ColumnValues
from scoehr.release.documents import Document, decode_html, decode_json, decode_table
from scoehr.release.protected_values import collect_protected_values
from scoehr.release.value_search import ProtectedValueScanner
from scoehr.schema.column_types import CategoryType
from scoehr.schema.table_schema import Schema
from scoehr.workflows import run
from tiny import TINY

RNG = np.random.default_rng(0)
PATIENT_INDICES = np.repeat(np.arange(200), RNG.integers(1, 12, 200))
MEDICARE_NUMBERS = np.array([f"1EG{index % 9}-TE{index % 7}-MK{index:03}" for index in range(200)])
RANDOM_WORDS = np.array(["".join(RNG.choice(list("abcdefghiklmnoprstu"), 8)).title() for _ in range(200)])
VISITS = pd.DataFrame(
    {
        "patient_id": PATIENT_INDICES + 1,
        "medicare": MEDICARE_NUMBERS[PATIENT_INDICES],
        "hiv": RNG.choice(["yes", "no"], 200)[PATIENT_INDICES],
        "sbp": RNG.normal(130, 15, len(PATIENT_INDICES)).round(),
    }
)
VISITS_WITHOUT_KEY = VISITS.drop(columns="patient_id")
DEFAULT_TYPE_NAMES = {"patient_id": "identifier", "medicare": "category", "hiv": "flag", "sbp": "continuous"}
WRONG_SCHEMA = {"patient_key": None, "columns": {"medicare": {"kind": "category"}}}
CLINICIANS = ["Piotr Kowalczyk", "Siobhan Brennan", "Joost Achterberg", "Annika Lindqvist"]


def build_scanner(real, type_names=None, dropped_names=(), declared_names=(), **privacy):
    type_names = DEFAULT_TYPE_NAMES | (type_names or {})
    columns = {name: {"kind": type_names.get(name, "category")} for name in real if name not in dropped_names}
    table = pa.Table.from_pandas(real)
    schema = Schema(columns=columns)
    column_types = {name: column_type.infer_parameters(table[name]) for name, column_type in schema.columns.items()}
    return ProtectedValueScanner(
        collect_protected_values(table, Schema(columns=column_types), PrivacyConfig(**privacy), declared_names)
    )


def count_disclosures(scanner, content):
    if isinstance(content, dict):
        columns = {name: ColumnValues.from_column(pa.chunked_array([list(cells)])) for name, cells in content.items()}
        content = Document("synthetic", columns)
    return {disclosure.column: disclosure.value_count for disclosure in scanner.find_disclosures([content])}


def contains_medicare_number(text):
    return any(number in text for number in MEDICARE_NUMBERS)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    VISITS_WITHOUT_KEY.to_csv("data.csv", index=False)
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(TINY))
    (tmp_path / "schema.yaml").write_text(yaml.safe_dump(WRONG_SCHEMA))
    return tmp_path


@pytest.mark.parametrize("options", [(), ("--no-privacy-tests",)])
def test_misclassified_identifier_blocks_release(scoehr, directory, options):
    outcome = scoehr("run", "data.csv", "--out", "out", "--config", "tiny.yaml", "--schema", "schema.yaml", *options)
    assert outcome.code == 1
    assert "of column 'medicare' in synthetic.csv" in outcome.err
    assert sorted(path.name for path in (directory / "out").iterdir()) == ["metrics.json", "report.html"]
    metrics, report = ((directory / "out" / name).read_text() for name in ("metrics.json", "report.html"))
    assert not contains_medicare_number(outcome.out + outcome.err + metrics + report)
    assert json.loads(metrics)["privacy_flagged"] is True
    assert "Do not release" in report


def test_fit_rejects_model_that_stores_identifiers(scoehr, directory):
    outcome = scoehr("fit", "data.csv", "--out", "model", "--config", "tiny.yaml", "--schema", "schema.yaml")
    assert outcome.code == 1
    assert "of column 'medicare' in the model" in outcome.err
    assert not contains_medicare_number(outcome.err)
    assert not (directory / "model").exists()


def test_run_releases_when_pooling_is_off(directory):
    synthesizer = Synthesizer(TINY, quiet=True, privacy={"pool_rare": False, "tests": False})
    assert run.run_pipeline(synthesizer, "data.csv", "out", schema=WRONG_SCHEMA).evaluation.metrics["disclosures"] == []
    assert contains_medicare_number((directory / "out/release/synthetic.csv").read_text())


def test_evaluation_report_redacts_person_level_values():
    result = evaluate(
        VISITS_WITHOUT_KEY,
        train=VISITS_WITHOUT_KEY[:800],
        holdout=VISITS_WITHOUT_KEY[800:],
        schema=WRONG_SCHEMA,
        privacy_tests=False,
    )
    assert not contains_medicare_number(result.render_report() + json.dumps(result.metrics))


@pytest.mark.parametrize(
    "real",
    [
        VISITS_WITHOUT_KEY,
        VISITS_WITHOUT_KEY.sample(frac=1, random_state=0).reset_index(drop=True),
        VISITS.drop(columns="hiv"),
        VISITS.assign(patient_id=VISITS["patient_id"].mask(VISITS["patient_id"].duplicated())),
        VISITS.assign(patient_id=VISITS["patient_id"].mask(PATIENT_INDICES < 20)),
        VISITS_WITHOUT_KEY.assign(record_id=np.arange(len(PATIENT_INDICES)), chart_no=PATIENT_INDICES + 4_000_001),
        VISITS_WITHOUT_KEY.assign(
            medicare=VISITS_WITHOUT_KEY["medicare"].mask(PATIENT_INDICES % 3 == 2, "not insured")
        ),
    ],
    ids=[
        "no key",
        "shuffled",
        "alias of the key",
        "key on first rows",
        "partly empty key",
        "other keys",
        "placeholder",
    ],
)
def test_person_level_column_is_detected(real):
    scanner = build_scanner(real, {"record_id": "identifier", "chart_no": "identifier"})
    assert count_disclosures(scanner, {"medicare": [*MEDICARE_NUMBERS[:18:3], "not insured"]}) == {"medicare": 6}


def test_surnames_are_found_under_any_header():
    real = VISITS_WITHOUT_KEY.assign(medicare=RANDOM_WORDS[PATIENT_INDICES])
    assert count_disclosures(build_scanner(real), {"medicare": RANDOM_WORDS[:9]}) == {"medicare": 9}


@pytest.mark.parametrize(
    "numbers",
    [np.arange(200) + 40_001, RNG.choice(90_000, 200, replace=False) + 10_000, RNG.uniform(51, 52, 200).round(5)],
    ids=["consecutive", "scattered", "coordinates"],
)
def test_identifiers_modeled_as_continuous_are_found(numbers):
    scanner = build_scanner(VISITS_WITHOUT_KEY.assign(medicare=numbers[PATIENT_INDICES]), {"medicare": "continuous"})
    assert "medicare" in count_disclosures(scanner, {"medicare": numbers[:100]})


def test_coincidental_measurement_matches_are_ignored():
    incomes = RNG.normal(40_000, 2_000, 20_200).round()
    scanner = build_scanner(VISITS_WITHOUT_KEY.assign(medicare=incomes[PATIENT_INDICES]), {"medicare": "continuous"})
    assert np.isin(incomes[:200], incomes[200:]).mean() > 0.5
    assert count_disclosures(scanner, {"medicare": incomes[200:]}) == {}


@pytest.mark.parametrize("has_sex", [False, True])
def test_vocabularies_with_dependent_columns_are_not_reported(has_sex):
    item_indices = RNG.integers(0, 200, len(PATIENT_INDICES))
    real = pd.DataFrame(
        {
            "drug": RANDOM_WORDS[item_indices],
            "drug_class": RNG.choice(["statin", "opioid", "diuretic"], 200)[item_indices],
            "diagnosis": [f"E{10 + index // 10}.{index % 10}" for index in item_indices],
            "procedure": item_indices + 99_201,
            "section": np.where(item_indices < 100, "medicine", "surgery"),
        }
    )
    real["procedure"] = RNG.permutation(real["procedure"])
    real["section"] = np.where(real["procedure"] < 99_300, "medicine", "surgery")
    if has_sex:
        real["sex"] = RNG.choice(["F", "M"], len(real))
    common_values = {name: cells.value_counts().loc[lambda counts: counts >= 5].index for name, cells in real.items()}
    assert count_disclosures(build_scanner(real), common_values) == {}


def test_declared_category_protects_only_rare_labels():
    real = VISITS.assign(
        surgeon=RNG.choice(CLINICIANS, len(PATIENT_INDICES)), assistant=RNG.choice(CLINICIANS, len(PATIENT_INDICES))
    )
    real.loc[np.bincount(PATIENT_INDICES).argmax() == PATIENT_INDICES, "surgeon"] = "Tunde Oyelaran"
    scanner = build_scanner(real, {"assistant": "text"}, declared_names=["surgeon"])
    assert count_disclosures(scanner, {"surgeon": CLINICIANS}) == {}
    assert count_disclosures(scanner, {"surgeon": ["Tunde Oyelaran"]}) == {"surgeon": 1}
    assert count_disclosures(build_scanner(real, {"assistant": "text"}), {"surgeon": CLINICIANS})["assistant"] == 4


def test_pseudonym_source_values_are_protected():
    table = pa.table({"surgeon": CLINICIANS * 10})
    schema = Schema().model_copy(
        update={"columns": {"surgeon": CategoryType().model_copy(update={"kind": "pseudonym"})}}
    )
    scanner = ProtectedValueScanner(collect_protected_values(table, schema, PrivacyConfig()))
    assert count_disclosures(scanner, {"surgeon": ["surgeon 01", CLINICIANS[0]]}) == {"surgeon": 1}


def test_common_words_and_small_numbers_are_ignored():
    real = VISITS.assign(
        age=RNG.integers(17, 90, 200)[PATIENT_INDICES],
        sex=RNG.choice(["Female", "Male"], 200)[PATIENT_INDICES],
        race=RNG.choice(["White", "Black"], 200)[PATIENT_INDICES],
        surname=np.array(["Long", "White", "Small", "Page", "Day", *RANDOM_WORDS[5:]])[PATIENT_INDICES],
        account=PATIENT_INDICES * 4_999 + 123_456,
    )
    scanner = build_scanner(real, {"surname": "text"}, dropped_names=["patient_id", "age", "sex", "account"])
    assert count_disclosures(scanner, {"sbp": range(200), "race": ["White"]}) == {}
    page = '<p>This page is long. Small: 17 rows, 0.123456, <code>ab123456cd</code></p><path d="M 123456 1"/>'
    assert count_disclosures(scanner, decode_html("report", page)) == {}
    assert count_disclosures(scanner, decode_json("model", {"unit": "day", "labels": ["White"]})) == {}
    assert count_disclosures(scanner, decode_json("model", {"labels": ["Long"]})) == {"surname": 1}
    assert count_disclosures(scanner, decode_html("report", f"<p>Seen by {RANDOM_WORDS[9]}.</p>")) == {"surname": 1}


@pytest.mark.parametrize(
    ("surname", "is_detected"),
    [("Gibbs", True), ("Newton", True), ("Wilson", True), ("Long", False), ("Head", False), ("Bias", False)],
)
def test_only_output_words_mask_surnames(surname, is_detected):
    real = VISITS.assign(surname=np.array([surname, *RANDOM_WORDS[1:]])[PATIENT_INDICES])
    scanner = build_scanner(real, {"surname": "text"})
    disclosures = count_disclosures(scanner, decode_html("report", f"<p>Seen by {surname}.</p>"))
    assert disclosures == ({"surname": 1} if is_detected else {})


def test_generated_identifiers_may_overlap_only_other_columns():
    real = VISITS_WITHOUT_KEY.assign(
        patient_id=PATIENT_INDICES + 90_001, visit_id=np.arange(len(PATIENT_INDICES)) + 100_001
    )
    scanner = build_scanner(real, {"visit_id": "identifier"})
    assert count_disclosures(scanner, {"patient_id": np.arange(200) + 100_000}) == {}
    assert count_disclosures(scanner, {"patient_id": [90_017]}) == {"patient_id": 1}


def test_dropped_long_number_is_found_in_text():
    numbers = RNG.choice(10**9, 200) * 10 + 1
    scanner = build_scanner(VISITS_WITHOUT_KEY.assign(account=numbers[PATIENT_INDICES]), dropped_names=["account"])
    assert count_disclosures(scanner, {"hiv": [f"see {numbers[3]}"]}) == {"account": 1}


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet", ".xlsx", ".sav", ".dta", ".xpt"])
def test_every_output_format_is_decoded(tmp_path, suffix):
    path = tmp_path / f"synthetic{suffix}"
    write_table(pa.table({"remark": [f"card {MEDICARE_NUMBERS[7]}", "b", "c"], "sbp": [1.0, 2.0, 3.0]}), path)
    assert count_disclosures(build_scanner(VISITS_WITHOUT_KEY), decode_table(path)) == {"medicare": 1}


def test_unused_value_labels_categories_and_metadata_are_searched(tmp_path):
    scanner = build_scanner(VISITS_WITHOUT_KEY)
    labels = {"code": {1.0: "first", 2.0: str(MEDICARE_NUMBERS[0])}}
    pyreadstat.write_sav(pd.DataFrame({"code": [1.0]}), str(tmp_path / "a.sav"), variable_value_labels=labels)
    assert count_disclosures(scanner, decode_table(tmp_path / "a.sav")) == {"medicare": 1}
    column = pa.DictionaryArray.from_arrays([0], ["first", str(MEDICARE_NUMBERS[0])])
    pq.write_table(pa.table({"code": column}, metadata={"remark": MEDICARE_NUMBERS[1]}), tmp_path / "a.parquet")
    assert count_disclosures(scanner, decode_table(tmp_path / "a.parquet")) == {"medicare": 2}


def test_model_arrow_schema_is_searched(directory, monkeypatch):
    load_table = run.load_table
    metadata = {"remark": MEDICARE_NUMBERS[0]}
    monkeypatch.setattr(run, "load_table", lambda *arguments: load_table(*arguments).replace_schema_metadata(metadata))
    synthesizer = Synthesizer(TINY, quiet=True, privacy={"tests": False})
    schema = {"columns": {"medicare": {"kind": "text"}}}
    result = run.run_pipeline(synthesizer, "data.csv", "out", schema=schema).evaluation
    assert result.metrics["disclosures"] == [{"column": "medicare", "value_count": 1, "files": ["the model"]}]
