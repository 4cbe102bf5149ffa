"""Find the key columns of a table: those whose values link the rows of exactly one patient."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from scoehr.io.patient_id_column import UNNAMED_INDEX_PREFIX
from scoehr.schema.column_types import CategoryType, ContinuousType, CountType, IdentifierType
from scoehr.schema_inference.record_linkage.agreement import AgreementResult, AgreementTest
from scoehr.schema_inference.record_linkage.derived_columns import depends_on_parts, find_concatenated_parts
from scoehr.schema_inference.record_linkage.factorized_columns import MISSING_CODE, FactorizedColumn, count_groups
from scoehr.schema_inference.record_linkage.key_candidates import KeyCandidate, KeyFormat, is_event_name, is_group_name
from scoehr.schema_inference.record_linkage.links import KeyLink, compute_connected_components

MAX_MERGE_RATIO = 1.5
"""The maximum factor by which an additional link may reduce the patient count. Above it, the link merges patients."""
MAX_SCOPE_COLUMNS = 40
MAX_SMALL_GROUP_ROWS = 12
"""The maximum mean rows per value at which one stable attribute indicates a patient, and not a drug or a bed."""
_MIN_SERIAL_EVENNESS = 0.7
"""The Simpson evenness above which a column may contain serial numbers."""
_BASELINE_GROUP_SIZE = 4
"""The number of adjacent key values that a baseline grouping merges into one group."""


@dataclass(frozen=True)
class _LinkProposal:
    """A candidate's link, with its measured agreement."""

    candidate: KeyCandidate
    link: KeyLink
    agreement: AgreementResult

    @property
    def sort_key(self) -> tuple:
        """Sorts the most probable patient key first."""
        candidate = self.candidate
        return (
            not candidate.has_patient_name,
            candidate.key_format is KeyFormat.NATURAL_LANGUAGE,
            not self.agreement.is_confirmed,
            not candidate.has_generic_name,
            candidate.key_format is not KeyFormat.IDENTIFIER,
            candidate.has_event_name,
            len(candidate.column.distinct_values),
        )


class PatientKeySearch:
    """Selects the columns that link the rows of one patient.

    Args:
        agreement_test: Provides the table's columns, and measures each candidate grouping.
        declared_link: The patient key in the user's schema, if any.
        dropped_columns: The columns that the user drops. They need less evidence to be keys.
    """

    def __init__(
        self, agreement_test: AgreementTest, declared_link: KeyLink | None, dropped_columns: Collection[str]
    ) -> None:
        self.dropped_columns = dropped_columns
        self.agreement_test = agreement_test
        self.columns = agreement_test.columns
        self.declared_link = declared_link
        candidates = map(KeyCandidate.from_column, self.columns.values())
        self.candidates = {candidate.name: candidate for candidate in candidates if candidate}
        self.parts_by_concatenation = {
            name: parts
            for name, candidate in self.candidates.items()
            if (parts := find_concatenated_parts(candidate.column, agreement_test))
        }
        """The columns that each candidate joins, if it is a concatenation."""
        self.unique_patient_keys = [
            candidate
            for candidate in self.candidates.values()
            if candidate.is_unique
            and candidate.column.non_missing_count > 0.9 * len(candidate.column.codes)
            and (candidate.has_patient_name or candidate.column.normalized_name == "id")
        ]
        """Columns with a patient key name and unique values, which imply that each row is a distinct patient."""

    def find_links(self) -> list[KeyLink]:
        """Return the accepted links, with the most probable patient key first."""
        declared_column = self.declared_link and self.declared_link.column
        candidates = [candidate for candidate in self.candidates.values() if candidate.name != declared_column]
        proposals = sorted(filter(None, map(self._propose_link, candidates)), key=lambda proposal: proposal.sort_key)
        if self.declared_link:
            return self._accept_proposals(proposals, [self._complete_declared_link(self.declared_link)])
        # A contradicted key is discarded only if another key is confirmed, and that key is not a visit ID.
        if any(proposal.agreement.is_confirmed and not proposal.candidate.has_event_name for proposal in proposals):
            proposals = [proposal for proposal in proposals if not proposal.agreement.is_contradicted]
        if not proposals and not self.unique_patient_keys:
            composite_proposals = (
                self._find_composite_key(candidate)
                for candidate in candidates
                if candidate.key_format is not KeyFormat.NATURAL_LANGUAGE
                and candidate.simpson_evenness > _MIN_SERIAL_EVENNESS
                and candidate.name not in self.parts_by_concatenation
            )
            proposals = list(filter(None, composite_proposals))[:1]
        return self._accept_proposals(proposals, [])

    def _complete_declared_link(self, link: KeyLink) -> KeyLink:
        """Add a scope column or forward filling to the declared `link` if it needs one. The link is always accepted."""
        if link.additional_key_columns or self.columns[link.column].non_missing_count == 0:
            return link
        proposal = self._propose_link_by_name(KeyCandidate(self.columns[link.column], KeyFormat.IDENTIFIER))
        return proposal.link if proposal else link

    def _propose_link(self, candidate: KeyCandidate) -> _LinkProposal | None:
        if self.is_matched_set_key(candidate):
            return None
        if candidate.has_patient_name or candidate.has_generic_name:
            return self._propose_link_by_name(candidate)
        if candidate.is_unique:
            return self._propose_forward_fill_link(candidate, has_key_name=False)
        proposal = self._measure_link(candidate, KeyLink(candidate.name))
        if not self._is_supported(proposal):
            return None
        parts = self.parts_by_concatenation.get(candidate.name)
        return proposal if not parts or self._has_evidence_beyond_parts(proposal, parts) else None

    def _has_evidence_beyond_parts(self, proposal: _LinkProposal, parts: Sequence[FactorizedColumn]) -> bool:
        """Return whether a concatenation links patients, given that its `parts` are constant by construction."""
        candidate = proposal.candidate
        if proposal.agreement.is_confirmed or candidate.name in self.dropped_columns:
            return True
        agreement = self.agreement_test.measure_grouping(
            candidate.column.codes, {candidate.name, *(part.name for part in parts)}, [part.codes for part in parts]
        )
        attributes = [self.columns[name] for name in agreement.stable_columns]
        has_attribute = not all(depends_on_parts(attribute, candidate.column, parts) for attribute in attributes)
        return has_attribute or (candidate.is_contiguous and not agreement.is_contradicted)

    def _propose_link_by_name(self, candidate: KeyCandidate) -> _LinkProposal | None:
        """Propose a column with a patient key name. It needs no evidence, but a composite key may replace it."""
        if candidate.is_unique:
            return self._propose_forward_fill_link(candidate, has_key_name=True)
        proposal = self._measure_link(candidate, KeyLink(candidate.name))
        if not proposal.agreement.is_confirmed and not proposal.agreement.stable_columns:
            is_contradicted = proposal.agreement.is_contradicted
            proposal = self._find_composite_key(candidate, is_contradicted) or proposal
        if proposal.agreement.is_contradicted and candidate.has_generic_name and candidate.rows_per_value > 20:
            return None
        return proposal

    def is_matched_set_key(self, candidate: KeyCandidate) -> bool:
        """Return whether `candidate` identifies the matched sets of a case-control study.

        A matched set passes the agreement test, because its members have the same sex and age. It is recognized only
        if another column has a unique patient key for each row.
        """
        row_keys = [key for key in self.unique_patient_keys if key is not candidate]
        if row_keys and (candidate.has_group_name or candidate.has_case_name):
            return True
        return not candidate.is_unique and any(_is_foreign_key(candidate.column, key.column) for key in row_keys)

    def _measure_link(
        self, candidate: KeyCandidate, link: KeyLink, baselines: Sequence[np.ndarray] = ()
    ) -> _LinkProposal:
        if candidate.key_format is KeyFormat.OPAQUE and not baselines:
            # For a measurement or a hierarchical code, adjacent values determine the same columns. For a key, they
            # do not.
            codes = candidate.column.codes
            ranks = candidate.column.compute_ranks_by_row()
            baselines = [np.where(codes == MISSING_CODE, MISSING_CODE, ranks // _BASELINE_GROUP_SIZE)]
        group_ids = link.compute_group_ids(self.columns.__getitem__)
        key_names = {link.column, *link.additional_key_columns}
        concatenation_names = {
            name for name, parts in self.parts_by_concatenation.items() if all(part.name in key_names for part in parts)
        }
        agreement = self.agreement_test.measure_grouping(group_ids, key_names | concatenation_names, baselines)
        return _LinkProposal(candidate, replace(link, stable_columns=tuple(agreement.stable_columns)), agreement)

    def _is_supported(self, proposal: _LinkProposal) -> bool:
        """Return whether the agreement of `proposal` is better explained by a patient key than by other causes."""
        candidate = proposal.candidate
        agreement = proposal.agreement
        # A first name determines sex, and a code determines its description. Neither is evidence of a patient key.
        sex_names = {column.name for column in self.agreement_test.sex_columns}
        stable_attributes = [self.columns[name] for name in agreement.stable_columns if name not in sex_names]
        attribute_count = sum(
            len(column.distinct_values) <= len(candidate.column.distinct_values) / 4 for column in stable_attributes
        )
        has_stable_sex = len(stable_attributes) < len(agreement.stable_columns)
        has_small_groups = candidate.rows_per_value <= MAX_SMALL_GROUP_ROWS
        if (
            candidate.has_group_name
            or candidate.resembles_vocabulary
            or (self.unique_patient_keys and not has_small_groups)
        ):
            return agreement.is_confirmed and has_stable_sex and bool(stable_attributes)
        if agreement.is_contradicted:
            # The key may identify a mother, while the sex column describes her babies.
            has_evidence = attribute_count + candidate.is_contiguous >= 2
            return (
                has_evidence
                and has_small_groups
                and candidate.key_format is not KeyFormat.NATURAL_LANGUAGE
                and not self.unique_patient_keys
            )
        if candidate.key_format is KeyFormat.NATURAL_LANGUAGE:
            has_key_layout = has_small_groups or candidate.is_contiguous
            return (attribute_count > 0 and has_key_layout) or (has_stable_sex and bool(stable_attributes))
        if has_stable_sex or (candidate.key_format is KeyFormat.IDENTIFIER and agreement.is_person_level):
            return True
        if attribute_count and (has_small_groups or candidate.is_contiguous or candidate.resembles_record_numbers):
            return True
        return not self.unique_patient_keys and self._has_key_structure(candidate)

    def _has_key_structure(self, candidate: KeyCandidate) -> bool:
        """Return whether `candidate` has the format and row order of a key.

        Without evidence from other columns, linking the rows of such a column is the safer choice for privacy.
        """
        if not candidate.has_uniform_length or candidate.name in self.agreement_test.slowly_varying_attributes:
            return False
        is_dropped = candidate.name in self.dropped_columns
        if isinstance(candidate.column.column_type, ContinuousType) and not is_dropped:
            return candidate.is_contiguous and candidate.name == next(iter(self.columns))
        if candidate.is_contiguous:
            return True
        if candidate.rows_per_value > 2 * MAX_SMALL_GROUP_ROWS or candidate.name.startswith(UNNAMED_INDEX_PREFIX):
            return False
        return candidate.key_format is KeyFormat.IDENTIFIER or (
            is_dropped and candidate.simpson_evenness > _MIN_SERIAL_EVENNESS
        )

    def _propose_forward_fill_link(self, candidate: KeyCandidate, has_key_name: bool) -> _LinkProposal | None:
        """Propose a key that is present only in each patient's first row."""
        codes = candidate.column.codes
        missing_fraction = np.mean(codes == MISSING_CODE)
        if codes[0] == MISSING_CODE or missing_fraction < 0.1:
            return None
        # In a sorted file, adjacent rows agree even if they belong to different patients.
        baseline_group_ids = np.cumsum(codes != MISSING_CODE) // _BASELINE_GROUP_SIZE
        proposal = self._measure_link(candidate, KeyLink(candidate.name, is_forward_filled=True), [baseline_group_ids])
        agreement = proposal.agreement
        is_plausible = has_key_name and missing_fraction >= 0.4 and not agreement.is_contradicted
        return proposal if agreement.stable_columns or is_plausible else None

    def _find_composite_key(self, candidate: KeyCandidate, is_contradicted: bool = False) -> _LinkProposal | None:
        """Find a column, such as the site, within which the candidate's numbers restart."""
        if candidate.is_unique:
            return None
        codes = candidate.column.codes
        has_key_name = candidate.has_patient_name or candidate.has_generic_name
        for scope in self._get_scope_columns(candidate):
            # A site's rows are contiguous in the file. A visit number also distinguishes rows, but is interleaved.
            is_contiguous_scope = np.count_nonzero(np.diff(scope.codes)) < 2 * len(scope.distinct_values)
            has_group_name = is_group_name(scope.normalized_name)
            if not (is_contiguous_scope or has_group_name or (has_key_name and not candidate.is_contiguous)):
                continue
            link = KeyLink(candidate.name, (scope.name,))
            proposal = self._measure_link(candidate, link, [codes, scope.codes])
            agreement = proposal.agreement
            is_unique = (
                count_groups(link.compute_group_ids(self.columns.__getitem__)) == candidate.column.non_missing_count
            )
            if is_contradicted and (is_unique or agreement.is_person_level):
                return proposal
            if agreement.stable_columns and (is_contiguous_scope or has_group_name):
                return proposal
            if (
                has_key_name
                and has_group_name
                and is_contiguous_scope
                and _restarts_within_scope(candidate.column, scope)
            ):
                return proposal
        return None

    def _get_scope_columns(self, candidate: KeyCandidate) -> list[FactorizedColumn]:
        """Return the possible scope columns of `candidate`: those with a group name first, then by cardinality."""
        max_value_count = 2 * np.quantile(candidate.column.value_counts, 0.95)
        scopes = [
            column
            for column in self.columns.values()
            if isinstance(column.column_type, CategoryType | CountType | IdentifierType)
            and column is not candidate.column
            and 2 <= len(column.distinct_values) <= max_value_count
            and all(column is not sex_column for sex_column in self.agreement_test.sex_columns)
            and not is_event_name(column.normalized_name)
        ]
        scopes.sort(key=lambda column: (not is_group_name(column.normalized_name), len(column.distinct_values)))
        return scopes[:MAX_SCOPE_COLUMNS]

    def _accept_proposals(self, proposals: list[_LinkProposal], links: list[KeyLink]) -> list[KeyLink]:
        """Extend `links` with each proposal whose grouping is nested with the current patient grouping."""
        groupings = [link.compute_group_ids(self.columns.__getitem__) for link in links]
        is_trusted = bool(links)
        for proposal in proposals:
            link = proposal.link
            group_ids = link.compute_group_ids(self.columns.__getitem__)
            if links and (not proposal.agreement.is_person_level or not _is_nested(groupings, group_ids, is_trusted)):
                continue
            if links and proposal.candidate.resembles_measurement:
                continue
            if link.is_forward_filled and links and not proposal.candidate.has_patient_name:
                continue
            if proposal.candidate.key_format is KeyFormat.NATURAL_LANGUAGE or (
                links and proposal.candidate.key_format is KeyFormat.OPAQUE
            ):
                # Two patients may have the same name or postal code, but rarely the same stable attributes too.
                complete_columns = [
                    name for name in link.stable_columns if np.all(self.columns[name].codes != MISSING_CODE)
                ]
                link = replace(link, additional_key_columns=(*link.additional_key_columns, *complete_columns))
            is_trusted = is_trusted or proposal.candidate.has_patient_name
            links = [*links, link]
            groupings.append(link.compute_group_ids(self.columns.__getitem__))
        return links


def _is_nested(groupings: list[np.ndarray], group_ids: np.ndarray, is_trusted: bool) -> bool:
    """Return whether a new grouping refines the existing patients or, unless they are trusted, coarsens them.

    Args:
        groupings: The group IDs of the accepted links, each of shape (row_count,).
        group_ids: The new grouping, shape (row_count,).
        is_trusted: Whether an accepted link is declared or has a patient key name.
    """
    is_covered = np.any([grouping != MISSING_CODE for grouping in groupings], axis=0) & (group_ids != MISSING_CODE)
    if not is_covered.any():
        return True
    patient_ids = compute_connected_components(groupings, len(group_ids))
    patient_count = count_groups(patient_ids[is_covered])
    merged_count = count_groups(compute_connected_components([patient_ids, group_ids], len(group_ids))[is_covered])
    if not is_trusted:
        patient_count = min(patient_count, count_groups(group_ids[is_covered]))
    return merged_count * MAX_MERGE_RATIO >= patient_count


def _restarts_within_scope(column: FactorizedColumn, scope: FactorizedColumn) -> bool:
    """Return whether `column` counts up from its minimum, almost consecutively, within each value of `scope`."""
    ranks_by_scope = pd.Series(column.compute_ranks_by_row()).groupby(scope.codes)
    return bool((ranks_by_scope.nunique() >= 0.9 * (ranks_by_scope.max() + 1)).all())


def _is_foreign_key(column: FactorizedColumn, key: FactorizedColumn) -> bool:
    """Return whether `column` references `key`, and most of its groups contain the referenced row."""
    is_self_reference = column.get_numeric_values_by_row() == key.get_numeric_values_by_row()
    return bool(is_self_reference.sum() > 0.5 * len(column.distinct_values))
