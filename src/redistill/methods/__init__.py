"""Recover's methods: the synthesis loop, and the starts and losses that it is given.

Importing this package registers the built-in parts, in the way that a plug-in registers its own.
"""

from redistill.methods.losses import centroid, inversion, regression
from redistill.methods.starts import coresets, nearest, noise, patches, real, spanning

__all__ = ["centroid", "coresets", "inversion", "nearest", "noise", "patches", "real", "regression", "spanning"]
