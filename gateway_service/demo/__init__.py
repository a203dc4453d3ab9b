"""`rollout-gateway demo`: the whole job on a small real model, with nothing to set up."""
