"""The status of one privacy test, and the overall status of all tests."""

from typing import Any

PASSED = "passed"
FLAGGED = "flagged"
INCONCLUSIVE = "inconclusive"
"""The test could not run, or its estimate reached the minimum effect size without being significant."""
NOT_APPLICABLE = "not_applicable"
"""The table has no column of the type that the test examines."""
NOT_ASSESSED = "not_assessed"
"""The privacy tests were disabled."""

_SEVERITY_BY_STATUS = {NOT_APPLICABLE: 0, PASSED: 1, INCONCLUSIVE: 2, FLAGGED: 3}


def convert_to_flag(status: str) -> bool | None:
    """Return True if `status` is flagged, False if it is passed, and otherwise None."""
    return {FLAGGED: True, PASSED: False}.get(status)


def add_overall_status(results: dict[str, Any]) -> dict[str, Any]:
    """Return `results` with the most severe `status` of its tests, and `flagged`, which is None if inconclusive."""
    statuses = [PASSED, *(test["status"] for test in results["tests"].values())]
    if results["too_few"] or results["untested_columns"]:
        statuses.append(INCONCLUSIVE)
    overall_status = max(statuses, key=lambda status: _SEVERITY_BY_STATUS[status])
    return results | {"status": overall_status, "flagged": convert_to_flag(overall_status)}


def merge_privacy_results(results: dict[str, Any], other_results: dict[str, Any], description: str) -> dict[str, Any]:
    """Return `results`, with each test replaced by its counterpart in `other_results` if that is more severe.

    `description` says how `other_results` was measured. It is stored as the `context` of each test taken from there.
    """
    tests = dict(results["tests"])
    for name, other_test in other_results["tests"].items():
        if _SEVERITY_BY_STATUS[other_test["status"]] > _SEVERITY_BY_STATUS[tests[name]["status"]]:
            tests[name] = other_test | {"context": description}
    return add_overall_status(results | {"tests": tests})
