"""whynan explains why a training run went NaN. Its public surface is the command line and report.json."""

__version__ = "0.1.0"
