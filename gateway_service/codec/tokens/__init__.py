"""Text to token ids, and ids to bytes."""
