"""Whether a model is safe to train through the gateway."""
