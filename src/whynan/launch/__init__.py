"""Start a process, and signal it."""
