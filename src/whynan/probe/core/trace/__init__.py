"""A step as a graph of ops, and where a bad value began in it."""
