"""Store a bad step for another machine, and run it there."""
