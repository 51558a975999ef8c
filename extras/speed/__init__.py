"""Time the four scripts beside TRL and beside plain transformers loops."""
