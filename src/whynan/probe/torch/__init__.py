"""The PyTorch adapter. `hooks.install` is its way in."""
