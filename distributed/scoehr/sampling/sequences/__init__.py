"""Generate the visit sequences of whole patients."""
