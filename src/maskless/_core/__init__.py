"""Holds the masks, the memory layouts and safe loading. Nothing here knows a framework or a back end."""
