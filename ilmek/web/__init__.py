"""An HTTP API, two chat protocols and a console, as one ASGI app. It needs the extra `web`."""

from ilmek.web.app import create_app
from ilmek.web.public import Public

__all__ = ["Public", "create_app"]
