"""The one way in which tests reach into the probe to break it."""

_BREAK = """
    import functools, importlib
    def broken(*args, **kwargs):
        raise {error}
    module, *names, last = {victim!r}.split()
    setattr(functools.reduce(getattr, names, importlib.import_module("_whynan_probe." + module)), last, broken)
"""


def broken(victim, error="KeyError('injected')"):
    """The start of a script. `victim` is a module of the probe and the names in it, with spaces between them."""
    return _BREAK.format(victim=victim, error=error)
