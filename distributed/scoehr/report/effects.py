"""State in words whether regression effects keep their size in the synthetic table."""

from typing import Any, NamedTuple

from scoehr.metrics.utility.attenuation import (
    EQUIVALENCE_MARGIN,
    INFLATED,
    PRESERVED,
    SHRUNKEN,
    SLOPE_TOLERANCE,
)

_MAX_LISTED_TERM_COUNT = 3


class ModelDisplaySpec(NamedTuple):
    """The names of a regression model, of its effects and of their coefficients."""

    title: str
    effect_name: str
    coefficient_name: str


MODEL_DISPLAY_SPECS = {
    "logistic": ModelDisplaySpec("logistic regression", "odds ratio", "log odds ratios"),
    "linear": ModelDisplaySpec("linear regression", "coefficient", "coefficients"),
    "cox": ModelDisplaySpec("Cox regression", "hazard ratio", "log hazard ratios"),
}


class Finding(NamedTuple):
    """One statement of the summary."""

    text: str
    is_warning: bool = False


def describe_effects(metrics: dict[str, Any]) -> list[Finding]:
    """Return the findings of `metrics` on the attenuation of the whole table, and on the user's regression."""
    utility = metrics["utility"]
    findings = [_describe_attenuation(utility["attenuation"], "across the table", "regression coefficients")]
    regression = utility["regression"]
    if "undefined" in regression:
        if metrics["target"] is not None:
            reason = regression["undefined"]
            findings.append(Finding(f"No regression of “{metrics['target']}” was compared, because {reason}.", True))
        return findings
    display_spec = MODEL_DISPLAY_SPECS[regression["family"]]
    scope = f"in the {display_spec.title} of “{metrics['target']}”"
    findings.append(_describe_attenuation(regression["attenuation"], scope, display_spec.coefficient_name))
    return [*findings, _describe_conclusions(regression, display_spec)]


def _describe_attenuation(result: dict[str, Any], scope: str, coefficient_name: str) -> Finding:
    if "undefined" in result:
        return Finding(f"The size of the effects {scope} was not verified, because {result['undefined']}.", True)
    slope = result["value"]
    measurement = (
        f"synthetic {coefficient_name} are {slope:z.2f} times the real ones"
        f" (95% interval {result['low']:z.2f} to {result['high']:z.2f})"
    )
    if result["status"] in (SHRUNKEN, INFLATED):
        consequence = "understate" if result["status"] == SHRUNKEN else "overstate"
        return Finding(
            f"Effects {scope} are {result['status'].upper()}: {measurement}. Estimates from this table will"
            f" {consequence} associations.",
            True,
        )
    if result["status"] == PRESERVED:
        return Finding(
            f"Effects {scope} keep their size on average: {measurement}, which rules out a change of more than"
            f" {EQUIVALENCE_MARGIN:.0%}."
        )
    if abs(slope - 1) <= SLOPE_TOLERANCE:
        return Finding(f"Effects {scope} have about their real size on average, but some may differ: {measurement}.")
    direction = SHRUNKEN if slope < 1 else INFLATED
    return Finding(f"Effects {scope} may be {direction}: {measurement}. Sampling error could also explain that.", True)


def _describe_conclusions(regression: dict[str, Any], display_spec: ModelDisplaySpec) -> Finding:
    terms = regression["terms"]
    opposing_terms = [term for term in terms if not term["same_conclusion"]]
    changed_terms = [term for term in terms if term["same_conclusion"] and term["changed"]]
    text = (
        f"{display_spec.effect_name.capitalize()}s with the same conclusion as in the training table:"
        f" {len(terms) - len(opposing_terms)} of {len(terms)}. The intervals overlap by"
        f" {regression['synthetic']['overlap']:.0%} on average."
    )
    if opposing_terms:
        text += f" The conclusion differs for {_list_terms(opposing_terms)}."
    if changed_terms:
        text += f" The size differs by more than sampling error for {_list_terms(changed_terms)}."
    return Finding(text, bool(opposing_terms or changed_terms))


def _list_terms(terms: list[dict[str, Any]]) -> str:
    """List the `terms` whose intervals overlap least, with their estimates."""
    descriptions = [
        f"“{term['term']}” (real {format_effect(term['train'])}, synthetic {format_effect(term['synthetic'])})"
        for term in sorted(terms, key=lambda term: term["overlap"])[:_MAX_LISTED_TERM_COUNT]
    ]
    if len(terms) > _MAX_LISTED_TERM_COUNT:
        descriptions.append(f"and {len(terms) - _MAX_LISTED_TERM_COUNT} more")
    return ", ".join(descriptions)


def format_number(value: float) -> str:
    """Format `value` with about three significant digits, and with thousands separators if it is large."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.2f}" if 0.1 <= abs(value) < 10 else f"{value:z.3g}"


def format_effect(effect: dict[str, float] | None, with_interval: bool = False) -> str:
    """Format the `value` of `effect`, followed by its `low` and `high` if `with_interval` is true."""
    if effect is None:
        return "not estimable"
    interval = f" ({format_number(effect['low'])} to {format_number(effect['high'])})" if with_interval else ""
    return format_number(effect["value"]) + interval
