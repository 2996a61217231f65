"""Follow the training, and hand each bad step to the core."""
