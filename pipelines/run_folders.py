"""The folders of `voxshard run`: what is checked before any work, and what is outdated or kept."""

import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from prep.core.findings import UsageError
from prep.core.manifest import MANIFEST_FILE, read_manifest
from prep.core.storage import Storage, writing
from prep.io.nifti import mask_file_name
from prep.outputs import Outputs, named_results
from prep.sources.case import TEST, Case
from prep.sources.listing import list_source
from prep.sources.tree import case_files
from train.cli import requested_settings
from train.config.run_folder import CONFIG_FILE, WEIGHTS_FILE, read_config
from train.config.settings import Requested
from train.data.dataset import open_data
from train.evaluate.run import claim_report
from train.export.run import claim_export
from train.fit.resume import changed_settings, claim_run, has_work, is_finished
from train.predict.ensemble import CARD_FILE
from train.predict.sidecars import labels_path

if TYPE_CHECKING:
    from pipelines.run import WholeRunOptions

logger = logging.getLogger(__name__)

_DATA, _MODEL, _TEST, _EXPORT, _EARLIER = "data", "model", "test", "export", "earlier"


class RunFolders:
    """The paths of data, model, test and export, for a run with the `requested` settings.

    If `init` names this same OUTPUT, its finished model is moved to `earlier/N` and fine-tuned.
    """

    def __init__(self, options: "WholeRunOptions", requested: Requested) -> None:
        self._storage = Storage()
        self._options = options
        folder = options.output
        self.data, self.model, self.test, self.export = (
            os.path.join(folder, name) for name in (_DATA, _MODEL, _TEST, _EXPORT)
        )
        self._masks = os.path.join(self.test, "masks")
        self.remedy = (
            f"To fine-tune the finished model and keep it, add --init {shlex.quote(folder)}. To "
            f"train anew, give another OUTPUT, or move {self.model} away."
        )
        init = requested.init
        own = map(os.path.realpath, (folder, self.model, self.export))
        is_own = init is not None and os.path.realpath(init) in own
        # Whether the finished model gives way to a new one, if the cases or settings have changed.
        self.renews = is_own and is_finished(self._storage, self.model)
        if is_own:
            init = self._last_kept() or self.model
        elif init and self._storage.is_file(os.path.join(init, _MODEL, CONFIG_FILE)):
            init = os.path.join(init, _MODEL)
        self.requested = replace(requested, init=init)

    @property
    def parent(self) -> str | None:
        """Names the model whose weights are yet to be read. A run that goes on has its own."""
        if self.renews:
            return self.model
        goes_on = self.keeps_records() and not self._difference()
        return None if goes_on else self.requested.init

    def keeps_records(self) -> bool:
        """Tells whether a model that is to stay in its place has been begun on the records."""
        return has_work(self._storage, self.model) and not self.renews

    def is_done(self) -> bool:
        """Tells whether the model is trained, and was exported after that."""
        card = os.path.join(self.export, CARD_FILE)
        weights = os.path.join(self.model, WEIGHTS_FILE)
        if not (is_finished(self._storage, self.model) and self._storage.is_file(card)):
            return False
        return os.path.getmtime(card) >= os.path.getmtime(weights)

    def claim(self, config_file: str | None) -> None:
        """Refuses now whatever a later step would refuse to replace, or to go on with."""
        try:
            self.require_same_run()
            self._claim_files(config_file)
        except UsageError as error:
            raise UsageError(str(error).replace("--output", "OUTPUT")) from None

    def require_same_run(self) -> None:
        """Refuses if the model was begun with other settings, or on other records."""
        if self.keeps_records() and (difference := self._difference()):
            raise UsageError(f"{difference}. {self.remedy}")

    @contextmanager
    def with_parents_split(self) -> Iterator[None]:
        """Starts a first conversion from the manifest of the parent's study, if this is that study.

        Its folds and test set then stand. Otherwise most held-out cases would be left unscored, as
        the parent was trained on them.
        """
        storage, parent = self._storage, self.requested.init
        manifest = os.path.join(self.data, MANIFEST_FILE)
        data = os.path.join(os.path.dirname(os.path.normpath(parent or "")), _DATA)
        theirs = os.path.join(data, MANIFEST_FILE)
        outputs = Outputs(storage, "prep")
        is_copied = False
        if parent and storage.is_file(theirs) and not storage.is_file(manifest):
            known = set(read_manifest(storage, data).folds_by_case)
            is_copied = 2 * len(known.intersection(case.id for case in self._cases)) > len(known)
        if is_copied:
            logger.info(f"The folds, the test set and the excluded cases are those of {data}.")
            outputs.write(manifest, storage.read(theirs))
        try:
            yield
        except UsageError:
            if is_copied:
                outputs.discard([manifest])
            raise

    def is_outdated(self) -> bool:
        """Tells whether the finished model is to give way to a fine-tuned one."""
        return self.renews and self._difference() is not None

    def keep_model(self) -> str:
        """Moves the model, its scores and its export to a new folder, which it returns."""
        kept = self._kept(self._kept_count() + 1)
        with writing(kept):
            os.makedirs(kept, exist_ok=True)
            for path in self._results():
                os.rename(path, os.path.join(kept, os.path.basename(path)))
        self.renews = False
        self.requested = replace(self.requested, init=os.path.join(kept, _MODEL))
        return kept

    def remove_outdated(self) -> None:
        """Deletes the unedited test results of an earlier model, or of a test set that is gone."""
        storage = self._storage
        if read_manifest(storage, self.data).test and is_finished(storage, self.model):
            return
        outputs = Outputs(storage, "test", named=named_results(storage, self.data))
        outputs.discard([*outputs.own_files(self.test), *outputs.own_files(self._masks)])

    def _kept(self, number: int) -> str:
        return os.path.join(self._options.output, _EARLIER, str(number))

    def _kept_count(self) -> int:
        """Returns the highest number under which a model is kept. The user may delete others."""
        names = self._storage.list(os.path.join(self._options.output, _EARLIER)).folders
        numbers = (int(name) for name in names if name.isdecimal())
        return max(
            (n for n in numbers if os.path.lexists(os.path.join(self._kept(n), _MODEL))), default=0
        )

    def _last_kept(self) -> str | None:
        """Names the parent of a fine-tuning in this OUTPUT, as its config spells that."""
        if has_work(self._storage, self.model):
            init = read_config(self._storage, self.model).requested.init
            return init if init and re.search(rf"{_EARLIER}/\d+/{_MODEL}$", init) else None
        number = self._kept_count()
        return os.path.join(self._kept(number), _MODEL) if number else None

    def _difference(self) -> str | None:
        """Says how the settings or the records differ from those that the model was begun with."""
        config = read_config(self._storage, self.model)
        data = None
        with suppress(UsageError):  # The conversion mends a data set that has lost files.
            data = open_data(self.data)
        fold = requested_settings(self._options, data).fold
        if changes := changed_settings(config, replace(self.requested, fold=fold)):
            return (
                f"{self.model} holds a run in which {'; '.join(changes)}. Give the first settings "
                "to go on with it"
            )
        unlabelled = self.requested.unlabelled
        if data and config.data_digest != data.training_digest(unlabelled=unlabelled):
            return f"{self.data} has been converted again since {self.model} was begun on it"
        return None

    def _claim_files(self, config_file: str | None) -> None:
        storage, options = self._storage, self._options
        overwrite = options.overwrite
        files = config_file, options.table, options.labels, options.splits, options.plan
        inputs = [options.source, options.unlabelled, *files]
        if self.renews:  # Nothing is replaced, but no input may move.
            inputs += case_files(storage, self._cases)
            Outputs(storage, "train").spare(self._results(), inputs)
            return
        claim_run(Outputs(storage, "train", overwrite), self.model, config_file)
        claim_export(Outputs(storage, "export", overwrite), self.export, filter(None, inputs))
        if not storage.is_folder(self.test):
            return
        # Where the test set is drawn, any case may be in it.
        last = os.path.join(self.data, MANIFEST_FILE)
        is_drawn = options.test_fraction or (
            storage.is_file(last) and read_manifest(storage, self.data).test_fraction
        )
        tested = [case for case in self._cases if is_drawn or case.fold == TEST]
        if tested:
            outputs = Outputs(storage, "test", overwrite)
            masks = [os.path.join(self._masks, mask_file_name(case.id)) for case in tested]
            outputs.claim([*masks, labels_path(self._masks)], case_files(storage, self._cases))
            claim_report(outputs, self.test, *inputs, by=())

    def _results(self) -> list[str]:
        # The model moves last, so that a command that is killed before is simply repeated.
        return list(filter(os.path.lexists, (self.test, self.export, self.model)))

    @cached_property
    def _cases(self) -> tuple[Case, ...]:
        """Lists SOURCE. A failure gives no cases, and is left for the conversion to explain."""
        options = self._options
        listing = replace(options.listing(), output=os.path.abspath(self.data))
        try:
            return list_source(self._storage, options.source or "", listing).cases
        except UsageError:
            return ()
