"""The run folder, and the reports that are built, loaded and compared."""
