"""The `Lab` for any framework whose step can be walked as a list of ops. Between ops, values are NumPy arrays."""
