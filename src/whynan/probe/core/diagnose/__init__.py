"""Which experiments to run, and what they show."""
