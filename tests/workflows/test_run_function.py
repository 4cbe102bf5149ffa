"""`scoehr.run`, and the display of its result in a notebook."""

import json
import tempfile
from html.parser import HTMLParser

import pandas as pd
import pyarrow as pa
import pytest

import scoehr as scoehr_package
from scoehr.common.errors import ScoehrError
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.workflows import run
from tiny import TINY

MARKUP = '"><script>$a_{$ 年齢'
COHORT = simulate_emergency_visits(600).drop(columns=["arrived", "left"]).rename(columns={"admitted": MARKUP})
OPTIONS = {"config": TINY, "quiet": True, "privacy": {"tests": False}}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("run") / "out"


@pytest.fixture(scope="module")
def result(output_directory):
    return scoehr_package.run(COHORT, output_directory, rows=300, target=MARKUP, time="age", **OPTIONS)


def test_result_equals_written_files(result, output_directory):
    pd.testing.assert_frame_equal(result.synthetic, pd.read_parquet(output_directory / "release/synthetic.parquet"))
    assert result.synthetic.dtypes.equals(COHORT.dtypes)
    assert len(result.synthetic) == 300
    assert json.loads((output_directory / "metrics.json").read_text()) == result.evaluation.metrics
    assert result.evaluation.metrics["utility"]["regression"]["family"] == "cox"
    assert scoehr_package.Synthesizer.load(output_directory / "model").config.time == "age"


def test_notebook_display_escapes_text_and_adds_no_styles(result):
    for value in (result, result.evaluation, result.synthesizer.schema):
        markup = value._repr_html_()
        tags = []
        parser = HTMLParser()
        parser.handle_starttag = lambda tag, attributes, tags=tags: tags.append(tag)
        parser.feed(markup)
        assert not {"script", "style", "link"} & set(tags)
        assert "&gt;&lt;script&gt;" in markup


def test_frame_index_groups_patients_and_no_file_remains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    visits = COHORT[:200].loc[lambda frame: frame.index.repeat(3)].set_index("patient_id")
    visits["systolic"] = COHORT["systolic"].to_numpy()
    result = scoehr_package.run(visits, **OPTIONS)
    assert sum(result.evaluation.metrics["patients"].values()) == 200
    assert list(result.synthetic) == list(visits)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_refused_release_returns_no_frame(monkeypatch):
    sample_table = run._sample_table

    def sample_real_rows(synthesizer, row_count):
        return pa.Table.from_pandas(COHORT).cast(sample_table(synthesizer, row_count).schema)

    monkeypatch.setattr(run, "_sample_table", sample_real_rows)
    result = scoehr_package.run(COHORT, config=TINY, quiet=True)
    assert result.evaluation.privacy_flagged
    assert result.synthetic is None
    assert "Nothing was released" in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"resume": True}, "needs the `out`"), ({"rows": 0}, "at least 1"), ({"time": "age"}, "need a `target`")],
)
def test_invalid_options_are_rejected(options, expected_message):
    with pytest.raises(ScoehrError, match=expected_message):
        scoehr_package.run(COHORT, **OPTIONS, **options)
