"""Run the command line with `python -m scoehr`."""

from scoehr.cli.app import main

main()
