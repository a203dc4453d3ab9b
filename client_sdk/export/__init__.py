"""Episodes in the shape that each trainer takes. Importing this needs no trainer, and no torch.

The hooks that plug a runner into a trainer are in the modules whose names end in `_hook`.
"""

from client_sdk.export.arrays import to_arrays
from client_sdk.export.keeper import WeightKeeper
from client_sdk.export.messages import to_messages
from client_sdk.export.rows import RowTooLong
from client_sdk.export.skyrl import to_skyrl
from client_sdk.export.slime import to_slime
from client_sdk.export.trl import to_trl, to_trl_rollout
from client_sdk.export.verl import to_verl, to_verl_queue
from client_sdk.export.weights import push_weights

__all__ = [
    "RowTooLong",
    "WeightKeeper",
    "push_weights",
    "to_arrays",
    "to_messages",
    "to_skyrl",
    "to_slime",
    "to_trl",
    "to_trl_rollout",
    "to_verl",
    "to_verl_queue",
]
