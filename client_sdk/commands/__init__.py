"""The work of `rollout-gateway run` and `rollout-gateway session`."""
