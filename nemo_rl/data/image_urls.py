"""Downloading a row's image, which happens only with `data.fetch_image_urls`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from nemo_rl.base.image import MAX_BYTES, Image
from nemo_rl.errors import UserError, first_line

TIMEOUT_SECONDS = 30.0  # for one image, from connecting to its last byte


def fetch_image(url: str, origin: str) -> Image:
    """Download and check an image. Raises a `UserError` that begins with `origin` if either fails."""
    import aiohttp  # slow to import, and most runs do not need it

    try:
        with ThreadPoolExecutor(1) as thread:  # this thread may have an event loop already, as in a notebook
            data = thread.submit(asyncio.run, _download(url)).result()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        cause = f"it took over {TIMEOUT_SECONDS:g} s" if isinstance(error, TimeoutError) else first_line(error)
        raise UserError(f"{origin}: cannot fetch the image {url:.200} ({cause:.300}). Fix or remove it.") from error
    return Image.from_bytes(data, f"{origin}: {url:.200}")


async def _download(url: str) -> bytes:
    """Read a response's body, and stop once it is too large for an `Image`."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    data = bytearray()
    async with aiohttp.ClientSession(timeout=timeout, trust_env=True) as session, session.get(url) as response:
        response.raise_for_status()
        async for piece in response.content.iter_any():
            data += piece
            if len(data) > MAX_BYTES:
                break
    return bytes(data)
