"""Where the probe's own code is, so that its frames can be told from the user's."""

import os

PROBE_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
