"""The HTML report is released, so it must be self-contained, escape user text, and suppress counts below k."""

import base64
import json
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.evaluation import evaluate
from scoehr.report import figures
from scoehr.report.html import render_html_report
from scoehr.schema.table_schema import Schema

MARKUP = '<img src="x"> $a_{$ & 年齢'


@pytest.fixture(scope="module")
def metrics():
    cohort = simulate_emergency_visits(900).assign(zip=["02116", "10001"] * 450, site=["north", "south", "east"] * 300)
    cohort[MARKUP] = np.where(cohort["admitted"], "</table><script>", "<b>")
    cohort["email"] = [f"person{number}@example.org" for number in range(900)]
    cohort["date_of_birth"] = cohort["arrived"].str.replace("202", "196")
    cohort.loc[:2, "complaint"] = "kuru"
    cohort.loc[5:14, ["patient_id", "complaint"]] = [1, "one patient's ten visits"]
    cohort.loc[:1, "sex"] = "intersex"
    cohort.loc[0, ["age", "systolic"]] = [117, 7777]
    train = cohort[:600]
    holdout = cohort[600:]
    provenance = {"changed": {"age": 2 / 600, "lactate": 0.05, "triage": 0}, "settings": {MARKUP: 1}, "notes": [MARKUP]}
    forbidden_combinations = [
        {"complaint": ["kuru"], "admitted": [1]},
        {"systolic": [7777], "admitted": [1]},
        {"sex": ["M"], "pregnant": [1]},
    ]
    options = {
        "schema": Schema(rules=[{"rule": "never", "values": values} for values in forbidden_combinations]),
        "provenance": provenance,
    }
    return evaluate(train, train=train, holdout=holdout, target=f"{MARKUP}=<b>", **options).metrics


@pytest.fixture(scope="module")
def page(metrics):
    return render_html_report(metrics)


def extract_text(page):
    return re.sub(r"\s+", " ", re.sub(r"<[^>]+>", " ", page.partition("</style>")[2]))


def test_report_is_self_contained_and_escaped(page):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert not {tag for tag, _ in tags} & {"script", "link", "iframe"}
    links = [attributes[name] for _, attributes in tags for name in ("src", "href") if name in attributes]
    images = [base64.b64decode(link.partition(",")[2]) for link in links if not link.startswith("#")]
    assert all(link.startswith(("#", "data:image/svg+xml")) for link in links)
    assert len(images) == 4
    assert all(b"<svg" in image for image in images)
    assert "&lt;img src=&#34;x&#34;&gt; $a_{$ &amp; 年齢" in page


def test_verdict_comes_first(page, metrics):
    assert extract_text(page).index("Do not release") < 200


def test_report_omits_rare_values_and_identifiers(page, metrics):
    assert "never sex = M with pregnant = 1" in page
    private_pattern = r"kuru|ten visits|intersex|example\.org|(?<![\d.])(7777|117)\b"
    assert not re.search(
        private_pattern, extract_text(page) + json.dumps([column["groups"] for column in metrics["columns"]])
    )


def test_counts_below_k_cannot_be_recovered(page, metrics):
    for column in metrics["columns"]:
        row_counts = np.round(600 * np.array(column["train"]))
        assert row_counts.sum() == 600
        assert not ((row_counts > 0) & (row_counts < 5)).any()
    assert min(metrics["probabilities"]["train"]) * 600 > 4.99
    assert "lactate 5.0% age under 5 rows" in extract_text(page)


def test_checklist_reflects_synthetic_table_content(metrics):
    checklist = {entry["topic"]: entry["findings"] for entry in metrics["checklist"]}
    assert {
        topic: [name for finding in findings for name in finding["columns"]] for topic, findings in checklist.items()
    } == {
        "Identifiers": ["patient_id"],
        "Names, contact details and free text": ["email"],
        "Dates": ["arrived", "left"],
        "Birth dates": ["date_of_birth"],
        "Ages over 89": ["age"],
        "Postcodes and places": ["zip"],
        "Sites": ["site"],
        "Other categories": ["complaint"],
        "Rare levels": ["complaint", "sex"],
    }
    del checklist["Other categories"]
    assert all(finding["attention"] for findings in checklist.values() for finding in findings)
    assert "over 89 told apart" in checklist["Ages over 89"][0]["treatment"]
    assert "values that real patients have" in checklist["Identifiers"][0]["treatment"]


def test_clean_table_has_no_open_findings():
    cohort = simulate_emergency_visits(150)[["patient_id", "age", "sex"]].assign(
        age=lambda frame: frame["age"].clip(upper=89)
    )
    checklist = evaluate(cohort[:50], train=cohort[50:100], holdout=cohort[100:]).metrics["checklist"]
    assert [finding["attention"] for entry in checklist for finding in entry["findings"]] == [False, False]


def test_wide_table_report_is_under_five_megabytes(metrics):
    largest_histogram = max(metrics["columns"], key=lambda column: len(column["groups"]))
    columns = [
        largest_histogram | {"name": f"a rather long name of a column, number {number}"} for number in range(1000)
    ]
    points = dict.fromkeys(metrics["probabilities"], np.random.default_rng(0).uniform(0.001, 1, 3000).tolist())
    page = render_html_report(metrics | {"columns": columns, "probabilities": points})
    assert len(page.encode()) < 5e6
    assert "number 999" in page


def test_probability_plot_has_linear_and_log_panels(metrics):
    figure = figures.plot_dimension_wise_probabilities(dict.fromkeys(("one", "two", "three"), metrics["probabilities"]))
    assert [axes.get_xscale() for axes in figure.axes] == ["linear"] * 3 + ["log"] * 3
    assert pd.Series([axes.get_title() for axes in figure.axes]).str.startswith("two").tolist() == [0, 1, 0] * 2


@pytest.mark.parametrize(("cell", "is_leak"), [("I10;Q87.4", True), ("I10;Q87", False)])
def test_checklist_flags_rare_code_but_not_group(cell, is_leak):
    real = pd.DataFrame({"dx": ["I10;E11.9", "I10"] * 10 + ["Q87.4;E11.9", "Q87"]})
    schema = Schema(columns={"dx": {"kind": "code_list"}})
    result = evaluate(pd.DataFrame({"dx": [cell]}), train=real, holdout=real[:10], schema=schema)
    assert bool(result.metrics["checklist"][-1]["findings"]) == is_leak
    assert "Q87" not in json.dumps(result.metrics)
