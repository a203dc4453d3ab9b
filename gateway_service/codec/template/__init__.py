"""What a chat template accepts, and what it writes."""
