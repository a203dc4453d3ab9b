import typing

import pytest
import typing_extensions

from client_sdk.export import to_skyrl
from tests.export.support import mixed_batch

with pytest.MonkeyPatch.context() as patch:
    # On Python 3.11, pydantic refuses the standard TypedDict, which SkyRL uses.
    patch.setattr(typing, "TypedDict", typing_extensions.TypedDict)
    from skyrl.train.generators.base import GeneratorOutput, TrajectoryID
    from skyrl.train.generators.utils import concatenate_generator_outputs, get_metrics_from_generator_output
    from skyrl.train.utils.trainer_utils import validate_generator_output


@pytest.mark.parametrize("step_wise", [False, True])
@pytest.mark.parametrize("names", [None, [TrajectoryID("task", repeat) for repeat in range(3)]])
def test_skyrl_accepts_the_output(step_wise, names):
    output = to_skyrl(mixed_batch(), trajectory_ids=names, step_wise=step_wise)
    validate_generator_output(3, output, step_wise=step_wise)
    assert output.keys() <= GeneratorOutput.__annotations__.keys()
    assert len(output["response_ids"]) == 3 + step_wise


def test_a_failure_does_not_move_skyrls_mean_reward():
    output = concatenate_generator_outputs([to_skyrl(mixed_batch()), to_skyrl(mixed_batch())])
    assert get_metrics_from_generator_output(output, list("aaabbb"))["avg_score"] == 0.5
