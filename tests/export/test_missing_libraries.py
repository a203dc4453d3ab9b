"""A library that is not installed gives one line, which says how to get it."""

import sys
from importlib import import_module

import pytest

from client_sdk import export
from client_sdk.export.slime_hook import MilesGenerate, SlimeGenerate
from client_sdk.optional import NotInstalled
from tests.export.pictured import pictured
from tests.export.rich_rows import ByHand
from tests.export.support import agent, batch_of, episode, mixed_batch


def with_processor():
    return export.to_arrays(batch_of(episode(1.0, pictured())), pad_token_id=0, processor=object())


CASES = [
    ("verl", lambda: export.to_verl(mixed_batch(), pad_token_id=0)),
    ("torch", lambda: export.to_verl_queue(mixed_batch(), global_steps=0)),
    ("transfer_queue", lambda: export.verl.QueueRecords([], [], [], {}).put()),
    ("trl", lambda: export.to_trl_rollout(episode(1.0))),
    ("accelerate", lambda: import_module("client_sdk.export.trl_hook")),
    ("PIL", with_processor),
    ("torch", with_processor),
    ("slime", lambda: SlimeGenerate(ByHand(), agent)(None, None, {}).send(None)),
    ("miles", lambda: MilesGenerate(ByHand(), agent)(None).send(None)),
]


@pytest.mark.parametrize(("library", "use"), CASES, ids=[library for library, _ in CASES])
def test_it_is_named_with_its_install_command(library, use, monkeypatch):
    for name in [
        name for name in sys.modules if name.startswith((f"{library}.", "client_sdk.export.trl_hook"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(
        NotInstalled, match=rf"^.* needs {library}\S*, which is not installed. .*pip install.*$"
    ):
        use()
