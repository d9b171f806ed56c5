"""Taking in the images that come during episodes: from the user's code, and in the requests of agents."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakValueDictionary

from nemo_rl.base.image import Image
from nemo_rl.base.image_sources import read_image
from nemo_rl.chat.tokenizer import Encoder

# Decoding on the episodes' event loop would stall them all. With a single thread, the driver holds the pixels of one
# image at a time, and the processor needs no lock.
_DECODING_THREAD = ThreadPoolExecutor(1, thread_name_prefix="images")


class ImageIntake:
    """Checks that the model can read an image, and keeps one object for each image, however often it comes.

    An image is forgotten once no episode refers to it. The methods raise a `UserError` that begins with `origin` if an
    image is broken or too large, or the model cannot read it.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._by_digest = WeakValueDictionary[str, Image]()
        self._by_url = WeakValueDictionary[bytes, Image]()  # by a hash of the data URL

    @property
    def takes_images(self) -> bool:
        """Whether the model does."""
        return self._encoder.image_processor is not None

    async def admit(self, images: Sequence[Image], origin: str) -> list[Image]:
        """Return the shared objects for images from a row or from an episode's process."""
        shared = []
        for image in images:
            known = self._by_digest.get(image.digest)
            shared.append(known or await _in_decoding_thread(partial(self._admit, image, origin)))
        return shared

    async def read_url(self, url: str, origin: str) -> Image:
        """Return the image of a data URL. Any other URL, and any path, is refused without being read."""
        key = hashlib.sha256(url.encode(errors="replace")).digest()
        return self._by_url.get(key) or await _in_decoding_thread(partial(self._read, key, url, origin))

    def _read(self, key: bytes, url: str, origin: str) -> Image:
        self._encoder.processor_for(origin)
        image = self._by_url.get(key)  # another episode may have sent it while this one was waiting
        if image is None:
            image = self._by_url[key] = self._admit(read_image(url, origin, folder=None), origin)
        return image

    def _admit(self, image: Image, origin: str) -> Image:
        self._encoder.image_inputs([image], origin)  # the processor remembers the result, so rendering decodes nothing
        return self._by_digest.setdefault(image.digest, image)


async def _in_decoding_thread(work: Callable[[], Image]) -> Image:
    return await asyncio.wrap_future(_DECODING_THREAD.submit(work))
