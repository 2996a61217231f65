"""Turn a replay into a graph of ops."""
