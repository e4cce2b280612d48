"""Where a prompt with images may be cut: by the end of a chunk, or by a prefix hit."""

from collections.abc import Iterator, Sequence

from tailrace_engine.image_spec import ImageSpec
from tailrace_engine.kv_cache.layout import Windows
from tailrace_engine.messages import Image
from tailrace_engine.scheduler.plan import ImageGrid


class ImageSpans:
    def __init__(self, spec: ImageSpec | None, windows: Windows) -> None:
        self._spec = spec
        self._shortest_window = min(filter(None, windows), default=None)

    def problem(self, images: Sequence[Image]) -> str | None:
        """Return why the model cannot take these images, if it cannot."""
        if self._spec is None:
            return "this engine does not read images"
        for span, columns in grids_of(images):
            if len(span) > self._spec.max_joint_span > 0:
                return f"an image may have at most {self._spec.max_joint_span} tokens"
            if self._spec.has_mrope and (not columns or len(span) % columns):
                return "an image's tokens must form whole rows"
        return None

    def chunk_end(self, images: Sequence[Image], end: int) -> int:
        """Tokens that see each other are computed together, even beyond the step's budget."""
        assert self._spec
        span = span_cut_at(images, end)
        return span.stop if span and self._spec.max_joint_span else end

    def max_hit(self, images: Sequence[Image], hit: int) -> int:
        """A hit has only the blocks within a window, which the rest of a span may look beyond."""
        assert self._spec
        span = span_cut_at(images, hit)
        window = self._shortest_window
        if span and window and self._spec.sees_behind_window and len(span) > window:
            return span.start
        return hit


def grids_of(images: Sequence[Image]) -> Iterator[ImageGrid]:
    return (ImageGrid(span, image.columns) for image in images for span in image.spans)


def span_cut_at(images: Sequence[Image], position: int) -> range | None:
    return next((span for span, _ in grids_of(images) if span.start < position < span.stop), None)
