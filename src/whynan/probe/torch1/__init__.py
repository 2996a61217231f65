"""The adapter for PyTorch 1.9 to 1.13, which has no function or dispatch modes to build on."""
