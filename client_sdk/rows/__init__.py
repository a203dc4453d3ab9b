"""A session's rows as a tree of turns, and the one way from that tree to a row."""
