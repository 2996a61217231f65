"""The command, as a script for a warm Python."""

from whynan.cli import main

main()
