"""The web page that shows episodes token by token."""

from client_sdk.viewer.saved import save_html

__all__ = ["save_html"]
