"""The part of whynan that runs inside the user's interpreter (Python 3.8+).

It is loaded by path under a private name, so its imports are all relative.
"""
