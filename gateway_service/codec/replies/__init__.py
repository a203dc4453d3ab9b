"""Sampled ids to reasoning, text and tool calls."""
