"""This is the GPU back end. Its kernels import no torch."""
