"""The forms in which values and episodes leave the process."""
