"""Recover's methods, one to a file, and the starts, canvases, views and groups that they share.

Importing this package registers the built-in parts, in the way that a plug-in registers its own.
"""

from redistill.methods import best, canvases, centroid, dance, dm, dsa, mtt, probe, regression, sre2l, starts

__all__ = ["best", "canvases", "centroid", "dance", "dm", "dsa", "mtt", "probe", "regression", "sre2l", "starts"]
