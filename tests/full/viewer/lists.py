from playwright.async_api import expect

from tests.full.viewer.browsers import column


async def listed(page, *keys):
    """Waits until the list has just these lines, by their first cells."""
    await expect(column(page, 1)).to_have_text([str(key) for key in keys])
