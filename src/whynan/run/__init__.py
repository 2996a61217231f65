"""Follow a command to its end, and publish its report."""
