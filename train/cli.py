"""The commands of `python -m train`. Each imports its work when it runs, so `--help` is instant."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from prep.commands.shell import FAILED, Command, dispatch
from prep.core.process import load_libraries, reuse_freed_memory
from train.backend.startup import (
    BACKENDS,
    choose_backend,
    loaded_backend,
    start_backend,
    start_tensorflow,
)
from train.options import (
    BackendOptions,
    CompareOptions,
    ConfigOptions,
    EvaluateOptions,
    ExportOptions,
    FitOptions,
    FoldOptions,
    InferenceOptions,
    PatchOptions,
    PredictOptions,
    PreviewOptions,
    ScoreTestSetOptions,
    TrainOptions,
)

if TYPE_CHECKING:
    from train.config.settings import Requested
    from train.data.dataset import Data
    from train.predict.runtime import RunOptions


def main(argv: Sequence[str] | None = None, program: str = "python -m train") -> int:
    """Runs the command that the arguments name, and returns its exit status."""
    return dispatch(argv, program, TRAIN, COMMANDS)


def train(options: TrainOptions) -> int:
    """Trains one model, or resumes its run."""
    started = time.monotonic()
    with _training_data(options) as (data, settings):
        from train.data.shards import Shards
        from train.fit import run

        run.train(
            Shards(data, settings.fold, settings.unlabelled),
            options.output,
            settings,
            started=started,
            overwrite=options.overwrite,
            config_file=options.config,
        )
    return 0


def predict(options: PredictOptions, **hooks: Any) -> int:
    """Writes a mask for each scan. With `hooks`, `predict_source` shares the work among workers."""
    load_libraries("train.predict.command")
    from train.predict.command import Options, predict_source

    _tune_memory()
    chosen = Options(
        run_options_of(options),
        formats=options.formats,
        align=options.align,
        probabilities=options.probabilities,
        overwrite=options.overwrite,
    )
    rejected = predict_source(
        options.model, options.source, options.output, options.listing(), chosen, **hooks
    )
    return options.status(rejected)


def score_test_set(options: ScoreTestSetOptions) -> int:
    """Scores a model on the test set of a converted data set, or compares two on it."""
    from train.evaluate import test_set

    _tune_memory()
    is_paired = isinstance(options, CompareOptions)
    score = test_set.compare_models if is_paired else test_set.score_test_set
    score(
        options.model,
        options.data,
        options.output,
        run_options_of(options),
        options.tolerance_mm,
        options.by,
        overwrite=options.overwrite,
    )
    return 0


def export(options: ExportOptions) -> int:
    """Writes a model that predicts without a training framework."""
    from train.export.run import export_model

    if loaded_backend() is None:
        start_tensorflow()
    export_model(
        options.model,
        options.output,
        onnx=options.onnx,
        scores=options.scores,
        data=options.data,
        overwrite=options.overwrite,
        trust_code=options.trust_code,
    )
    return 0


def requested_settings(options: ConfigOptions, data: "Data | None" = None) -> "Requested":
    """Returns the settings in `--config`, with the flags that were given in place of its own.

    With `data`, the default fold is the one that suits it.
    """
    from prep.core.storage import Storage
    from train.config.settings import Requested, read_settings

    flags = {
        name: value
        for name, value in vars(options).items()
        if name in Requested.__struct_fields__ and value is not None
    }
    flags.pop("unlabelled", None)  # That flag of `run` names a source to convert.
    if getattr(options, "no_unlabelled", False):
        flags["unlabelled"] = False
    defaults = {"fold": "all"} if data and data.has_none_to_spare else {}
    return read_settings(Storage(), options.config, flags, defaults)


def run_options_of(options: InferenceOptions) -> "RunOptions":
    """Returns how the flags say to run a model, and refuses a back end that is not installed."""
    from train.predict.runtime import RunOptions

    if options.backend in BACKENDS:
        choose_backend(options.backend)
    if not isinstance(options, PredictOptions):
        return RunOptions(
            options.backend, precision=options.precision, trust_code=options.trust_code
        )
    return RunOptions(
        options.backend,
        mirror=not options.no_mirror,
        clean_up=not options.no_clean_up,
        precision=options.precision,
        whole_scan=options.whole_scan,
        trust_code=options.trust_code,
    )


def _tune_memory() -> None:
    """Leaves malloc alone beside a card, where the threads that feed it would share one lock."""
    if not shutil.which("nvidia-smi"):
        reuse_freed_memory()


@contextmanager
def _training_data(options: PatchOptions) -> Iterator[tuple["Data", "Requested"]]:
    """Checks the settings and the data, then loads the back end, and keeps `prune` away."""
    from prep.dataset.shard import reading_shards
    from train.backend.cache import keep_compiled_programs
    from train.data.dataset import open_data

    keep_compiled_programs(choose_backend(options.backend))
    settings = requested_settings(options)
    data = open_data(options.data)
    if isinstance(options, FoldOptions):
        settings = requested_settings(options, data)
        data.training(settings.fold)  # Refuses a fold that leaves nothing to train on.
    _tune_memory()
    start_backend()  # Before Keras is imported in any other way, which would print its log lines.
    with reading_shards(options.data):
        yield data, settings


def _cross_validate(options: FitOptions) -> int:
    started = time.monotonic()
    with _training_data(options) as (data, settings):
        from train.fit.cross_validate import cross_validate

        cross_validate(
            data,
            options.output,
            settings,
            started,
            overwrite=options.overwrite,
            config_file=options.config,
        )
    return 0


def _preview(options: PreviewOptions) -> int:
    with _training_data(options) as (data, settings):
        from train.fit.preview import write_preview

        write_preview(
            data, options.output, settings, overwrite=options.overwrite, config_file=options.config
        )
    return 0


def _evaluate(options: EvaluateOptions) -> int:
    from train.evaluate.pairs import Request
    from train.evaluate.run import evaluate

    reuse_freed_memory()
    request = Request(
        predictions=options.predictions,
        truth=options.truth,
        output=options.output,
        listing=options.listing(),
        images=options.images,
        labels=options.labels,
        ignore_label=options.ignore_label,
        tolerance_mm=options.tolerance_mm,
        only_predicted=options.only_predicted,
        align=options.align,
        by=options.by,
        predicted_structures=options.predicted_structures,
        predicted_pattern=options.predicted_pattern,
    )
    return options.status(evaluate(request, overwrite=options.overwrite))


def _doctor(options: BackendOptions) -> int:
    from train.doctor import doctor

    _tune_memory()
    return 0 if doctor(options.backend) else FAILED


TRAIN = Command(
    train,
    TrainOptions,
    "train a 3D U-Net. The same command resumes a run that was stopped",
    "--data data --output run --minutes 30",
)
COMMANDS: dict[str, Command[Any]] = {
    "predict": Command(
        predict,
        PredictOptions,
        "write a mask for each scan, on the scan's own grid",
        "--model export --input new-scans --output masks --format rtstruct",
    ),
    "evaluate": Command(
        _evaluate,
        EvaluateOptions,
        "score any tool's masks against the truth",
        "--predictions masks --truth cases.csv --output scores --by site",
    ),
    "test": Command(
        score_test_set,
        ScoreTestSetOptions,
        "score a model on the test set of a converted data set",
        "--model run --data data --output scores",
    ),
    "compare": Command(
        score_test_set,
        CompareOptions,
        "say which of two models is better, on the test cases that neither has seen",
        "--model new-run --model old-run --data data --output comparison",
    ),
    "cross-validate": Command(
        _cross_validate,
        FitOptions,
        "train every fold, pool their scores, and leave them as one model",
        "--data data --output model --minutes 150",
    ),
    "export": Command(
        export,
        ExportOptions,
        "write a model that predicts with no TensorFlow",
        "--model run --output export",
    ),
    "doctor": Command(
        _doctor,
        BackendOptions,
        "try the device, and say what to mend if it cannot be used",
        "--backend jax",
    ),
    "preview": Command(
        _preview,
        PreviewOptions,
        "write a picture of augmented training patches",
        "--data data --output patches.png",
    ),
}
