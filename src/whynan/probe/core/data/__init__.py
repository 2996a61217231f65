"""The records behind a batch: which they are, what they are called, and leaving them out."""
