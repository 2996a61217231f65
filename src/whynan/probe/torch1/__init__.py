"""The adapter for PyTorch 1.9 to 1.13, which has no function or dispatch modes to build on."""

import re

import torch

# Checked here, since the adapter's modules use newer API as they load.
if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (1, 9):
    raise RuntimeError(f"whynan needs PyTorch 1.9 or later, and this is {torch.__version__}")
