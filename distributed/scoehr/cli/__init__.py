"""The `scoehr` command: argument parsing and printing."""

from scoehr.cli.app import main

__all__ = ["main"]
