"""One progress bar for work that has several stages."""

from collections.abc import Iterator

from gpusearch.search.indexing import Progress


def divide(progress: Progress, count: int) -> Iterator[Progress]:
    """Divide one progress bar into equal parts."""

    def part(stage: int) -> Progress:
        return lambda share: progress((stage + share) / count)

    return map(part, range(count))
