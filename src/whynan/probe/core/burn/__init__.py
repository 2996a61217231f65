"""The test of a GPU with known answers."""
