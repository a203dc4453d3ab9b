"""The types that all the parts share."""
