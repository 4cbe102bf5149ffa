"""Code lists are detected, protected and reconstructed as sets of codes."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from scoehr.preprocessing.transforms import pipeline

ROW_COUNT = 1500
CODES = [f"{letter}{group}.{detail}" for letter in "EIJK" for group in range(10, 20) for detail in range(4)]
CODE_COLUMNS = [f"dx{number:02}" for number in range(1, 7)]


@pytest.fixture(scope="module")
def code_lists():
    """The principal code is an injury, which is never a secondary code. One patient has a unique code."""
    rng = np.random.default_rng(3)
    weights = 1 / np.arange(2, len(CODES) + 2)
    secondary_codes = [
        rng.choice(CODES, size, replace=False, p=weights / weights.sum()) for size in rng.integers(0, 6, ROW_COUNT)
    ]
    code_lists = [[f"S7{rng.integers(3)}.0", *map(str, codes)] for codes in secondary_codes]
    code_lists[0] = ["S70.0", "Q87.4"]
    return code_lists


def build_code_frame(code_lists, column_names=CODE_COLUMNS):
    return pd.DataFrame([dict(zip(column_names, codes, strict=False)) for codes in code_lists], columns=column_names)


def extract_code_lists(frame):
    return [[code for code in row if isinstance(code, str)] for row in frame[CODE_COLUMNS].to_numpy()]


def assert_similar_code_lists(synthetic_lists, code_lists):
    assert all(len(set(codes)) == len(codes) for codes in synthetic_lists)
    assert all(codes[0][0] == "S" and all(code[0] != "S" for code in codes[1:]) for codes in synthetic_lists)
    real_counts = Counter(code for codes in code_lists for code in codes)
    synthetic_counts = Counter(code for codes in synthetic_lists for code in codes)
    assert (
        max(
            abs(real_counts[code] / len(code_lists) - synthetic_counts[code] / len(synthetic_lists))
            for code in real_counts
        )
        < 0.03
    )
    assert all(real_counts[code] >= 5 or "." not in code for code in synthetic_counts)


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_numbered_columns_decode_without_duplicates_or_holes(fit_table, code_lists, dtype):
    fitted = fit_table(build_code_frame(code_lists).astype(dtype))
    assert fitted.describe_constraints() == ["dx01, dx02 and 4 more are one list of codes without repeats or holes"]
    synthetic = fitted.sample_independent_rows()
    assert len(synthetic) == 4000
    assert (np.diff(synthetic.notna().to_numpy(int)) <= 0).all()
    assert_similar_code_lists(extract_code_lists(synthetic), code_lists)
    assert "Q87" not in fitted.codec.model_dump_json()


def test_integer_codes_are_detected_as_code_list(fit_table, code_lists):
    integer_by_code = {
        code: 1001 + 53 * index for index, code in enumerate(sorted({code for codes in code_lists for code in codes}))
    }
    fitted = fit_table(
        build_code_frame([[integer_by_code[code] for code in codes] for codes in code_lists]).astype("Int64")
    )
    synthetic = fitted.sample_independent_rows()
    assert len(fitted.describe_constraints("codes")) == 1
    assert synthetic.dx02.dropna().isin(integer_by_code.values()).mean() > 0.9
    assert set(synthetic.dtypes) == {pd.Int64Dtype()}


@pytest.mark.parametrize("separator", [";", "|", ", ", " "])
def test_delimited_codes_decode_to_one_cell(fit_table, code_lists, separator):
    fitted = fit_table({"diagnoses": [separator.join(codes) for codes in code_lists]})
    assert fitted.schema.columns["diagnoses"].separator == separator
    assert_similar_code_lists(
        [cell.split(separator) for cell in fitted.sample_independent_rows().diagnoses], code_lists
    )
    assert "Q87" not in fitted.codec.model_dump_json()


def test_sorted_and_empty_lists_are_preserved(fit_table, code_lists):
    synthetic = (
        fit_table({"icd": [";".join(sorted(codes[1:])) or None for codes in code_lists]}).decode_training_rows().icd
    )
    assert all(codes == sorted(codes) for codes in synthetic.dropna().str.split(";"))
    assert synthetic.isna().mean() == pytest.approx(np.mean([len(codes) == 1 for codes in code_lists]), abs=0.002)


def test_bucketed_rare_codes_keep_their_frequencies(fit_table, code_lists, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_CODE_FLAG_COUNT", 40)
    fitted = fit_table(build_code_frame(code_lists))
    assert len(fitted.codec.token_columns) <= 41
    synthetic_lists = extract_code_lists(fitted.decode_training_rows())
    assert_similar_code_lists(synthetic_lists, code_lists)
    assert len({code for codes in synthetic_lists for code in codes}) > 100
    assert np.mean([len(codes) for codes in synthetic_lists]) == pytest.approx(
        np.mean([len(codes) for codes in code_lists]), rel=0.03
    )


def test_code_repeated_by_one_patient_is_suppressed(fit_table, code_lists):
    frame = build_code_frame([code_lists[0]] * 9 + code_lists).assign(
        patient_id=[7] * 10 + list(range(100, 99 + ROW_COUNT))
    )
    assert "Q87" not in fit_table(frame, max_rows_per_patient=None).codec.model_dump_json()


@pytest.mark.parametrize("is_irregular", [False, True])
def test_short_list_reproduces_duplicates_and_holes(fit_table, code_lists, is_irregular):
    frame = build_code_frame([codes[1:] for codes in code_lists], ["diag_1", "diag_2", "diag_3"])
    if is_irregular:
        frame.loc[:99, "diag_2"] = frame.diag_1[:100]
        frame.loc[100:199, "diag_1"] = None
    synthetic = fit_table(frame).sample_independent_rows()
    assert (synthetic.diag_1 == synthetic.diag_2).any() == is_irregular
    assert (synthetic.diag_1.isna() & synthetic.diag_2.notna()).any() == is_irregular


def test_declared_list_accepts_any_names_and_types(fit_table, code_lists):
    frame = build_code_frame(
        [[100 + CODES.index(code) for code in codes[1:]] for codes in code_lists[1:]], list("wxyz")
    )
    synthetic = fit_table(frame, "rules: [{rule: codes, columns: [w, x, y, z]}]").sample_independent_rows()
    assert (np.diff(synthetic.notna().to_numpy(int)) <= 0).all()
    assert not (synthetic.w == synthetic.x).any()


@pytest.mark.parametrize("column_names", [CODE_COLUMNS, CODE_COLUMNS[:3], ["diagnosis"]])
def test_sex_specific_codes_are_excluded_for_men(fit_table, code_lists, column_names):
    """With three columns, no single column has enough occurrences of Z37.0 to establish the exclusion."""
    sex = np.array(["F", "M"] * (ROW_COUNT // 2))
    female_codes = ["O80.0", "Z37.0"][: len(column_names)]
    code_lists = [["O80.0"] if index % 10 == 0 else codes[::-1] for index, codes in enumerate(code_lists)]
    for number, row_index in enumerate(range(2, ROW_COUNT, 30)):
        code_lists[row_index] = [*CODES[: 1 + number % 2], "Z37.0"]
    synthetic = fit_table(build_code_frame(code_lists, column_names).assign(sex=sex)).sample_independent_rows()
    for code in female_codes:
        assert set(synthetic.sex[(synthetic[column_names] == code).any(axis=1)]) == {"F"}
    assert len(synthetic) > 3900  # the code is resampled, and the row is not rejected


def test_similar_columns_are_not_code_lists(fit_table):
    rng = np.random.default_rng(0)
    answers = {f"q{number}": rng.choice(["never", "often", "always"], ROW_COUNT) for number in range(1, 6)}
    wards = {
        f"ward_{number}": rng.choice([f"ward {letter}" for letter in "abcdefghijkl"], ROW_COUNT)
        for number in range(1, 5)
    }
    phones = [f"{rng.integers(200, 999)} {rng.integers(200, 999)} {rng.integers(1000, 9999)}" for _ in range(ROW_COUNT)]
    fitted = fit_table(
        answers | wards | {"reach": phones, "place": rng.choice(["Leeds, UK", "Lyon, France", "Oslo"], ROW_COUNT)}
    )
    assert fitted.describe_constraints() == []
    assert "reach" not in fitted.schema.modeled_columns
