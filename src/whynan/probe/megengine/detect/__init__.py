"""Read a step's numbers, and tell whether they are harmful."""
