"""Recover's methods: the synthesis loop, and the starts and losses that it is given.

Importing this package registers the built-in parts, in the way that a plug-in registers its own.
"""

from redistill.methods.losses import inversion, regression
from redistill.methods.starts import coresets, noise, patches, real, spanning

__all__ = ["coresets", "inversion", "noise", "patches", "real", "regression", "spanning"]
