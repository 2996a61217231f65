"""The stages that frameworks share whose step can be walked as a list of ops. Between ops, values are NumPy arrays."""
