"""One file for each kind of change that a replay can make."""
