"""Commands as the user's shell wants them, so that a printed one can be pasted."""

import os
import re
import shlex

_BARE_ON_WINDOWS = re.compile(r"[\w+\-./:\\]+")


def command_line(*words: str) -> str:
    return " ".join(map(quoted_for_windows, words)) if os.name == "nt" else shlex.join(words)


def quoted_for_windows(word: str) -> str:
    """Double quotes, which cmd.exe and PowerShell both take. `subprocess.list2cmdline` would leave & and ( bare."""
    if _BARE_ON_WINDOWS.fullmatch(word):
        return word
    # A program reads backslashes as escapes only before a quote. cmd.exe does not know \", so quotes are doubled.
    escaped = re.sub(r'\\+(?="|\Z)', r"\g<0>\g<0>", word).replace('"', '""')
    return f'"{escaped}"'
