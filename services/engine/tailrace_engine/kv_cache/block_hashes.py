"""The names under which the prefix cache knows a request's blocks."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from tailrace_engine.messages import Image


class BlockHashes:
    """A block's hash covers its tokens and images, all those before them, and the namespace."""

    def __init__(
        self, token_ids: list[int], namespace: str, block_size: int, images: Sequence[Image] = ()
    ) -> None:
        """`token_ids` is the request's own list, which grows as the request does."""
        self._token_ids = token_ids
        self._block_size = block_size
        # The tags N and B keep a namespace that a caller chose from passing for a block.
        self._last = sha256(b"N" + namespace.encode()).digest()
        self._hashes: list[bytes] = []
        self._images: dict[int, bytes] = {}  # by the first position of the block where they begin
        for image in images:
            first = image.start - image.start % block_size
            described = repr((image.digest, list(image.spans), image.columns)).encode()
            self._images[first] = self._images.get(first, b"") + described

    def __getitem__(self, index: int) -> bytes:
        """Return the hash of a block whose tokens are all known."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * self._block_size
            tokens = array("i", self._token_ids[start : start + self._block_size])
            images = self._images.get(start, b"")
            self._last = sha256(b"B" + self._last + tokens.tobytes() + images).digest()
            self._hashes.append(self._last)
        return self._hashes[index]
