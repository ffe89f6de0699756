"""Holds our warning class."""


class MasklessWarning(UserWarning):
    """Something may not be as asked for: a mask is left to torch, is not chosen by the key, or is drawn slowly."""


MasklessWarning.__module__ = "maskless.torch"
