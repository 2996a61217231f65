"""What is kept of each step, so that it can be run again."""
