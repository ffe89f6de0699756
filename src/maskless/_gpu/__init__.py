"""This is the GPU back end. Only its launcher imports torch."""
