"""Times each export on 1,024 and 4,096 episodes. `to_verl` is timed where verl is installed.

python -m benchmarks.export
"""

import time
from functools import partial
from importlib.util import find_spec

import numpy as np

from client_sdk import Batch, Episode, Trajectory, export
from client_sdk.records import Sampling, TurnSpan

PROMPT, RESPONSE, GROUP = 512, 2048, 8


def make_batch(count: int) -> Batch:
    rng = np.random.default_rng(0)

    def episode(index: int) -> Episode:
        row = Trajectory(
            prompt_ids=rng.integers(150_000, size=PROMPT).tolist(),
            response_ids=rng.integers(150_000, size=RESPONSE).tolist(),
            response_mask=rng.integers(2, size=RESPONSE).tolist(),
            response_logprobs=(-rng.random(RESPONSE)).tolist(),
            num_turns=1,
            kind="main",
            messages=[],
            turns=[TurnSpan("turn", None, 0, RESPONSE, "stop", [], Sampling())],
        )
        group, repeat = divmod(index, GROUP)
        return Episode(
            group_id=str(group),
            sample_index=group,
            repeat_index=repeat,
            status="ok",
            reward_score=rng.random(),
            trajectories=[row],
        )

    batch = Batch([episode(index) for index in range(count)])
    for group in batch.groups:
        group.assign_advantages()
    return batch


def main() -> None:
    exports = [
        partial(export.to_trl),
        partial(export.to_slime),
        partial(export.to_skyrl),
        partial(export.to_arrays, pad_token_id=0),
        partial(export.to_verl_queue, global_steps=1),
        *([partial(export.to_verl, pad_token_id=0)] if find_spec("verl") else []),
    ]
    warm_up, batches = make_batch(GROUP), [make_batch(1024), make_batch(4096)]
    print(f"Seconds of CPU, best of 3, for 1,024 and 4,096 episodes of {PROMPT} + {RESPONSE} tokens")
    for run in exports:
        run(warm_up)
        best = [min(seconds_of(run, batch) for _ in range(3)) for batch in batches]
        print(f"{run.func.__name__:14} {best[0]:5.2f} {best[1]:5.2f}")


def seconds_of(run: partial[object], batch: Batch) -> float:
    started = time.process_time()
    run(batch)
    return time.process_time() - started


if __name__ == "__main__":
    main()
