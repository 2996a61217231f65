"""Agreement among the ranks of a job."""
