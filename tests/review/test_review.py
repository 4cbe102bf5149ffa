"""The clinician review. All ratings in these tests are fictitious."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.io.files import read_table
from scoehr.review.scoring import compute_fleiss_kappa, score_ratings
from scoehr.review.workbooks import ReviewRatings


@pytest.fixture
def make_review(scoehr, tmp_path):
    """The real table is a CSV file with rounding noise and rare labels. The synthetic one is typed and has neither."""
    real = simulate_emergency_visits(300, 1)
    synthetic = simulate_emergency_visits(300, 2)
    real = real.assign(temperature=real["temperature"] + 0.00049, note="=1+1")
    real.loc[:59, "diagnosis"] = [f"Z{number:02}.1" for number in range(30)] * 2
    synthetic.loc[:59, "diagnosis"] = "(rare)"
    real.to_csv(tmp_path / "real.csv", index=False)
    synthetic.astype({"diabetes": bool, "age": float}).assign(note="=1+1").to_parquet(tmp_path / "synthetic.parquet")
    paths = [tmp_path / "synthetic.parquet", "--train", tmp_path / "real.csv", "--out", tmp_path / "review"]
    return lambda *options: scoehr("review", "make", *paths, "--records", 20, "--seed", 0, *options)


def read_unblinded_workbook(directory, reviewer=1):
    sheet = read_table(directory / f"review/workbooks/reviewer-{reviewer}.xlsx").to_pandas()
    return sheet.merge(pd.read_csv(directory / "review/key.csv"), left_on="Record", right_on="record")


def test_workbooks_are_shuffled_and_blinded(make_review, tmp_path):
    assert "real patients' records" in make_review().out
    first_workbook = read_unblinded_workbook(tmp_path, 1)
    second_workbook = read_unblinded_workbook(tmp_path, 2)
    assert first_workbook["source"].value_counts().tolist() == [20, 20]
    assert 5 < (first_workbook["source"][:20] == "real").sum() < 15
    assert first_workbook["case"].tolist() != second_workbook["case"].tolist()
    assert set(first_workbook["Details"]) == set(second_workbook["Details"])
    assert not set(first_workbook["Record"]) & set(second_workbook["Record"])
    for _, source_records in first_workbook.groupby("source"):
        text = "; ".join(source_records["Details"])
        assert "diagnosis: (other)" in text
        assert "note: =1+1" in text
        assert not re.search(r"patient_id|rare|Z\d|temperature: \d+\.\d\d|age: \d+\.|diabetes|missing|nan\b", text)
        assert 0 < source_records["Present"].str.contains("diabetes").sum() < 12


def test_complaints_filter_both_sources(make_review, tmp_path):
    assert (
        "fewer than 50 patients with that complaint" in make_review("--complaint", "heart_failure", "--records", 50).err
    )
    assert not (tmp_path / "review").exists()
    make_review("--complaint", "complaint=fever", "--complaint", "complaint=injury")
    assert set(read_unblinded_workbook(tmp_path)["Details"].str.extract(r"complaint: ([^;]+)")[0]) == {
        "fever",
        "injury",
    }
    assert "ratings in them" in make_review().err


def test_completed_workbooks_are_unblinded_and_scored(make_review, scoehr, tmp_path):
    make_review()
    key_option = ["--key", tmp_path / "review/key.csv"]
    paths = [tmp_path / f"{number}.csv" for number in (1, 2, 3)]
    assert "no ratings yet" in scoehr("review", "score", tmp_path / "review/workbooks/reviewer-1.xlsx", *key_option).err
    for reviewer, path in enumerate(paths, 1):
        sheet = read_unblinded_workbook(tmp_path, reviewer).sort_values("Details")
        sheet["Rating"] = np.where((sheet["source"] == "synthetic") & (reviewer == 1), "Not  realistic ", "Realistic")
        sheet[["Record", "Rating"]].to_csv(path, index=False)
    outcome = scoehr("review", "score", *paths, *key_option, "--out", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())["aggregations"]
    assert {name: rates["synthetic"]["value"] for name, rates in scores.items()} == {"all": 0, "majority": 1, "any": 1}
    assert {rates["real"]["value"] for rates in scores.values()} == {1}
    assert "agree on 67%" in outcome.out
    assert "second copy" in scoehr("review", "score", paths[0], paths[0], *key_option).err
    paths[0].write_text(paths[0].read_text().replace("Realistic", "maybe", 1))
    assert "must be 'realistic' or 'not realistic'" in scoehr("review", "score", *paths, *key_option).err


def test_scores_match_hand_computed_values():
    ratings = pd.DataFrame([[1, 1, 1], [1, 1, 0], [1, 0, 0], [0, 0, 0], [1, 1, 1], [1, 1, 1], [1, np.nan, 1]])
    scores = score_ratings(ReviewRatings(ratings, np.array([False] * 4 + [True] * 3)))
    assert (scores["cases"], scores["unrated"]) == (6, 1)
    assert [rates["synthetic"]["value"] for rates in scores["aggregations"].values()] == [0.25, 0.5, 0.75]
    assert scores["aggregations"]["majority"]["synthetic"]["low"] == pytest.approx(0.15, abs=0.001)  # Wilson, 2 of 4
    assert scores["agreement"]["pairs"] == pytest.approx(7 / 9)
    assert scores["agreement"]["kappa"]["value"] == pytest.approx((7 / 9 - 5 / 9) / (1 - 5 / 9))
    assert np.isnan(compute_fleiss_kappa(np.array([3, 3]), 3))
