class UsageError(Exception):
    """Wrong usage or unusable input. The message is all that the user sees."""

    exit_status = 2
