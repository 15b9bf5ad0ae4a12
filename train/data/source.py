"""What a run needs from its data, whether that is shards or a user's iterable."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from prep.core.grid import Shape
from prep.core.plan import Plan
from prep.core.storage import Storage
from prep.dataset.record import Record
from train.backend.interface import Backend
from train.config.covariates import Row
from train.config.lineage import CaseSplit
from train.config.run_folder import RunConfig
from train.data.pool import Pool
from train.data.sampler import StoredCase


class CaseToLabel(NamedTuple):
    """A case that self-training is to label. It has scribbles, or else no mask at all."""

    case: StoredCase | Record
    covariates: Row
    is_scribbled: bool


class CaseSource(Protocol):
    """Gives a run its cases. `Shards` and `Stream` implement it."""

    @property
    def storage(self) -> Storage:
        """Returns the storage that the run is written through."""

    @property
    def plan(self) -> Plan:
        """Returns the plan that the cases were preprocessed by."""

    @property
    def digest(self) -> str:
        """Identifies the data. A run is resumed only while this is unchanged."""

    @property
    def training_cases(self) -> int:
        """Counts the cases to train on, as far as that is known."""

    @property
    def unlabelled_scans(self) -> int:
        """Counts the scans without a mask that this run may learn from."""

    @property
    def training_shapes(self) -> list[Shape]:
        """Lists the training cases' shapes; of an iterable, only the first cases'."""

    @property
    def held_out_shapes(self) -> list[Shape]:
        """Lists the held-out cases' shapes."""

    @property
    def partly_labelled(self) -> bool:
        """Tells whether any case is not annotated for every class."""

    def describe(self) -> str:
        """Returns a line for the log about the cases."""

    def cohort(self) -> CaseSplit:
        """Says who is trained on and who is held out; of an iterable, those read so far."""

    def without(self, held_out: Collection[str]) -> "CaseSource":
        """Returns this source with those cases neither held out nor trained on."""

    def held_out(self) -> Iterable[Record]:
        """Gives the held-out cases."""

    def monitored(self) -> Iterable[Record]:
        """Gives the held-out cases, or else training cases, to watch during training."""

    def surveyed(self, count: int) -> Iterable[Record]:
        """Gives up to `count` training cases, always the same ones."""

    def covariates(self) -> tuple[Mapping[str, Row], Mapping[str, Row]]:
        """Returns the covariates by case: of those to train on, and of those held out."""

    def pool(self, config: RunConfig, window: Shape, backend: Backend) -> Pool:
        """Makes the pool that patches are drawn from."""

    def count_to_label(self, *, is_scribbled: bool) -> int:
        """Counts the cases that self-training can label: scans, and training cases if scribbled."""

    def to_label(self, config: RunConfig, backend: Backend, first: int) -> Iterator[CaseToLabel]:
        """Gives the cases for self-training in a seeded order without end, from the `first` on."""
