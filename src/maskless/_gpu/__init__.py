"""The GPU back end. Only its launcher imports torch."""
