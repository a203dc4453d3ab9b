"""Going on from a recorded reply, rendering only what is new."""
