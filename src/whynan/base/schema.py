"""The shape of what whynan stores."""

from typing import Any

Json = dict[str, Any]
REPORT_FORMAT = 1
