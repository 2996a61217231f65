"""What all frameworks share: evidence, history, origin tracing, the experiment plan and the verdict."""
