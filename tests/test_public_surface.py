"""What was released stays. Save an addition with `python -m tests.surface`."""

import pytest

from tests import surface


async def test_the_surface_is_the_promised_one():
    current, promised = await surface.current(), surface.promised()
    if lost := promised - current:
        pytest.fail(surface.listed("Users rely on these, which no longer hold:", lost), pytrace=False)
    if new := current - promised:
        pytest.fail(surface.listed("These are new. Run: python -m tests.surface", new), pytrace=False)


def test_saving_adds_and_never_takes_away(tmp_path):
    saved = tmp_path / "promised.txt"
    saved.write_text("note old\n")
    surface.save({"note old", "note new"}, saved)
    with pytest.raises(SystemExit, match="note old"):
        surface.save({"note new", "note newer"}, saved)
    assert saved.read_text() == "note new\nnote old\n"
