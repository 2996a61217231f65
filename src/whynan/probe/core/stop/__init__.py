"""Guard the checkpoints of a dead run, stop it, and give its last finite weights back."""
