"""Where pickles of version 0.1.0 look for these two classes."""

from tilewise.nn.registration import MixedDict, MixedList

__all__ = ["MixedDict", "MixedList"]
