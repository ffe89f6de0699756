"""This back end serves any torch device: the mask is drawn on the CPU, and standard operations do the rest."""
