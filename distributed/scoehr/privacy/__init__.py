"""Disclosure control, which is applied to the real table before anything is learned from it.

`disclosure_control` applies `rare_value_suppression` and `extreme_value_clipping`, both fitted on a `frequency_table`.
`generalization` caps ages and truncates dates. `identifier_disjointness` and `metadata_filter` keep real identifiers
and rare labels out of generated keys and stored file metadata.
"""
