"""Privacy attacks, their hypothesis tests, and the disclosure checklist."""
