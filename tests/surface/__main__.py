"""Adds what is new in the public surface to the saved file."""

import asyncio

from tests.surface import current, save

save(asyncio.run(current()))
