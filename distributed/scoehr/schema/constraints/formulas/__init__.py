"""The formula language of the `formula` and `check` rules: its parser and its interpreter."""
