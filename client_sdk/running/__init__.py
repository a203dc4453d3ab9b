"""How episodes are run: their options, their sessions, their retries and their order."""
