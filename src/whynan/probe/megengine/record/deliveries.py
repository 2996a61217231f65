"""Note the indices that a DataLoader draws."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

from ...core.data.left_out import Substitutes
from ...core.data.sources import DataSource, weakly


class LoaderPass(DataSource):
    """It stands in for the loader's sampler while an iterator is made, and that iterator keeps it."""

    def __init__(self, loader: Any, stop_watching: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        super().__init__(weakly(loader, "dataset"))
        self._sampler, self._transform, self._collator = loader.sampler, loader.transform, loader.collator
        self._stop_watching, self._on_failure = stop_watching, on_failure
        self.workers, self.batch_size = loader.num_workers, loader.sampler.batch_size

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._noted(iter(self._sampler), Substitutes(self))

    def _noted(self, batches: Iterator[Any], substitutes: Substitutes) -> Iterator[Any]:
        for indices in batches:
            try:
                indices = self.deliver(substitutes.of(indices)).indices
            except Exception as error:
                self._on_failure(error)
            yield indices

    def load(self, index: Any) -> Any:
        return self._transform.apply_batch([self.dataset[index]])[0]

    def collate(self, records: list[Any]) -> Any:
        return self._collator.apply(records)

    def enter_child(self) -> None:
        self._stop_watching()
