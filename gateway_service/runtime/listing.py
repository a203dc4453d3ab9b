"""The ids of all sessions in order, a page at a time.

A store can only give all of its ids at once, and older replicas keep no index of those that they make. So a
long listing puts the ids that are still to come into the store, where any replica finds them by the cursor.
"""

import re
import secrets
from typing import NamedTuple

from gateway_service.stores.base import Store

KEEP_SECONDS = 300
MAX_ID_BYTES = 128
# The comma sorts before all that an id may hold, so an older replica takes this cursor for its id.
CURSOR = re.compile(r"(?P<last_id>[^,]+),(?P<name>[0-9a-f]{32}),(?P<offset>[0-9]{1,10})")


class IdPage(NamedTuple):
    ids: list[str]
    next_cursor: str | None


async def page_of_ids(store: Store, cursor: str, limit: int) -> IdPage:
    if (place := CURSOR.fullmatch(cursor)) and (page := await _saved_page(store, place, limit)):
        return page
    ids = sorted(name for name in await store.session_ids() if name > cursor)
    if len(ids) <= limit:
        return IdPage(ids, None)
    last_id = ids[limit - 1]
    if not cursor:
        # Many callers want only the first page.
        return IdPage(ids[:limit], last_id)
    name = secrets.token_hex(16)
    await store.save_listing(name, _lines(ids[limit - 1 :]), KEEP_SECONDS)
    return IdPage(ids[:limit], f"{last_id},{name},0")


async def _saved_page(store: Store, place: re.Match[str], limit: int) -> IdPage | None:
    """None if the listing is no longer kept. The offset is that of the last id already given."""
    name, offset = place["name"], int(place["offset"])
    text = await store.read_listing(name, offset, (limit + 2) * (MAX_ID_BYTES + 1), KEEP_SECONDS)
    given, *ids = text.decode().removesuffix("\n").split("\n")
    if given != place["last_id"]:
        return None
    if len(ids) <= limit:
        await store.delete_listing(name)
        return IdPage(ids, None)
    offset += len(_lines([given, *ids[: limit - 1]]))
    return IdPage(ids[:limit], f"{ids[limit - 1]},{name},{offset}")


def _lines(ids: list[str]) -> bytes:
    return ("\n".join(ids) + "\n").encode()
