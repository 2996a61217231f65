"""Fixes as edits of the user's source. They are data: the host writes the diff, and nothing edits the file."""
