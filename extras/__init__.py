"""Everything beyond the four scripts. Run each as `python -m extras.NAME`."""
