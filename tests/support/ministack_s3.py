"""Serves the S3 of MiniStack on the listening socket whose descriptor is the argument.

It ends when anything arrives on standard input, or when that closes.
"""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from hypercorn.asyncio import serve
from hypercorn.config import Config
from ministack.app import app

Message = dict[str, Any]


async def guarded(
    scope: Message, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
) -> None:
    if scope["type"] == "lifespan":
        # MiniStack's own start would open more ports, and clear away Docker containers.
        while True:
            event = await receive()
            await send({"type": f"{event['type']}.complete"})
    # MiniStack lets anybody in.
    if scope["path"].startswith("/private") and b"authorization" not in dict(scope["headers"]):
        body = b"<Error><Code>AccessDenied</Code></Error>"
        await send({"type": "http.response.start", "status": 403, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})
    else:
        await app(scope, receive, send)


async def main() -> None:
    # In the event loop, so that it never ends between storing an object and storing its size.
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)
    config = Config()
    config.bind = [f"fd://{sys.argv[1]}"]
    config.backlog = 1024
    config.keep_alive_timeout = 3600
    config.keep_alive_max_requests = 1 << 30
    await serve(guarded, config)  # type: ignore[arg-type]


if __name__ == "__main__":
    asyncio.run(main())
