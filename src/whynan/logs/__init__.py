"""Diagnose a training run from what it printed."""
