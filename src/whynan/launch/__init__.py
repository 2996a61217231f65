"""Start the user's command with the probe, and stay with it."""
