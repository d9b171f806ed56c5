"""`Image`, an image file that is known by its content, and `ImageInput`, an image as one model reads it.

An image stays encoded, and on disk if it is from a file, until a worker or an engine needs its pixels. Reward
processes import this module, so it imports Pillow only when it decodes.
"""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nemo_rl.errors import UserError, first_line

if TYPE_CHECKING:
    import PIL.Image

FORMATS = ("JPEG", "PNG", "WEBP")
MAX_BYTES = 64 * 2**20
MAX_PIXELS = 64_000_000
_WHITE = (255, 255, 255, 255)


@dataclass(frozen=True)
class Image:
    """An image file. Two images are equal if a model would see the same pixels, whatever files they came in.

    The constructors decode the whole image once, and raise a `UserError` that begins with `origin` if it is broken,
    too large, or in another format than `FORMATS`.
    """

    digest: str  # a hash of the pixels that `open` gives
    size: tuple[int, int] = field(compare=False)  # width and height, after any EXIF rotation
    path: str | None = field(default=None, compare=False, repr=False)  # absolute
    data: bytes | None = field(default=None, compare=False, repr=False)  # if None, the bytes are read from `path`
    checksum: str = field(default="", compare=False, repr=False)  # a hash of the file's bytes

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> Self:
        _check_file_size(len(data), origin)
        return cls._of(_decode(data, origin), data)

    @classmethod
    def from_file(cls, path: Path, origin: str) -> Self:
        """The result holds only the path, so the file must stay as it is."""
        try:
            if path.exists() and not path.is_file():  # a pipe or a device may never end
                raise OSError("it is not a file")
            _check_file_size(path.stat().st_size, f"{origin}: {path}")
            data = path.read_bytes()
        except UserError:
            raise
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(
                f"{origin}: cannot read the image {path!s:.300} ({cause}). Correct the path, or remove the image."
            ) from error
        return replace(cls.from_bytes(data, f"{origin}: {path}"), path=str(path.absolute()), data=None)

    @classmethod
    def from_pil(cls, picture: "PIL.Image.Image", origin: str) -> Self:
        """Store a Pillow image losslessly, as a model will see it."""
        file = io.BytesIO()
        with _as_user_error(origin):
            _check_pixels(picture, origin)
            upright = _upright_rgb(picture)
            upright.info = {}
            upright.save(file, "PNG", compress_level=1)
        return cls._of(upright, file.getvalue())

    @classmethod
    def _of(cls, decoded: "PIL.Image.Image", data: bytes) -> Self:
        digest = _hash(repr(decoded.size).encode(), decoded.tobytes())
        return cls(digest, decoded.size, data=data, checksum=_hash(data))

    def read(self) -> bytes:
        """The file's bytes. Raises `UserError` if the file has gone or changed."""
        if self.data is not None:
            return self.data
        assert self.path is not None
        try:
            data = Path(self.path).read_bytes()
        except OSError as error:
            raise UserError(f"The image {self.path} can no longer be read ({first_line(error)}).") from error
        if _hash(data) != self.checksum:
            raise UserError(f"The image {self.path} has changed since the data was read. Start the run again.")
        return data

    def open(self) -> "PIL.Image.Image":
        """Decode the image: upright, in RGB, and with white behind whatever is transparent."""
        return _decode(self.read(), self.path or "An image")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled image carries its bytes, because another node may not see the file."""
        data = self.read() if self.path else self.data
        return type(self), (self.digest, self.size, self.path, data, self.checksum)

    def without_file(self) -> Self:
        """An equal image that cannot be read, for code that only tells images apart."""
        return replace(self, path=None, data=None)

    def __str__(self) -> str:
        """Checkpoints store hashes of rows, in which an image is this text. So it must never change."""
        return f"image {self.digest}"

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class ImageInput:
    """An image, with what a model's processor has said about it. `nn/image_processor.py` makes it.

    In a sequence, an image stands as *placeholder* tokens, at which the model reads the vision tower's *features* in
    place of embeddings. A sequence's placeholders belong to its images in order.
    """

    image: Image
    placeholder_id: int
    placeholders: int  # how many it takes
    patches: int  # about how many tokens the vision tower computes for it
    grid: tuple[int, ...] | None = None  # its patches in time, height and width, for a model with 3-D positions
    processor: str = field(default="", compare=False, repr=False)  # the `identity` of the processor that said so

    @property
    def digest(self) -> str:
        return self.image.digest


type Images = tuple[ImageInput, ...]  # those of one sequence, in order


def _hash(*pieces: bytes) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:32]


def _check_file_size(size: int, origin: str) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{origin} has an image of more than {MAX_BYTES // 2**20} MiB. Scale it down.")


def _check_pixels(picture: "PIL.Image.Image", origin: str) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise _too_many_pixels(origin)


def _too_many_pixels(origin: str) -> UserError:
    return UserError(f"{origin} has an image of more than {MAX_PIXELS:,} pixels. Scale it down.")


def _decode(data: bytes, origin: str) -> "PIL.Image.Image":
    import PIL.Image

    with _as_user_error(origin):
        picture = PIL.Image.open(io.BytesIO(data), formats=FORMATS)  # which reads only the header
        _check_pixels(picture, origin)
        return _upright_rgb(picture)


def _upright_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow would clip 16-bit grey at 255, and not scale it
        picture = _with_8_bits(picture)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, _WHITE), picture.convert("RGBA"))
    return picture.convert("RGB")


def _with_8_bits(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    import numpy as np
    import PIL.Image

    values = np.asarray(picture)
    is_transparent = values == picture.info.get("transparency", -1)
    return PIL.Image.fromarray(np.where(is_transparent, 255, values / 257 + 0.5).astype(np.uint8))


@contextmanager
def _as_user_error(origin: str) -> Iterator[None]:
    import PIL.Image

    try:
        with warnings.catch_warnings(action="ignore"):  # about damaged metadata, and sizes that are refused here
            yield
    except (UserError, MemoryError):
        raise
    except PIL.Image.DecompressionBombError:
        raise _too_many_pixels(origin) from None
    except PIL.UnidentifiedImageError:
        raise UserError(f"{origin} has an image that is no JPEG, PNG or WebP file. Convert or remove it.") from None
    except Exception as error:  # Pillow raises exceptions of many types for a damaged file
        raise UserError(f"{origin} has a broken image ({first_line(error)}). Replace or remove it.") from error
