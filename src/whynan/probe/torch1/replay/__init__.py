"""Run a step again with one thing changed, and leave the live run as it was."""
