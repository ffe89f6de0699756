"""Holds the CPU back end. Importing `backend` loads Numba, so that waits for the first call on the CPU."""
