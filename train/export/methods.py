"""Writes the model card's paragraph for a paper's methods, from what each run recorded."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from prep.core.findings import counted, sizes_text
from prep.core.plan import Channel
from train.config.run_folder import RunConfig
from train.config.settings import SAVED_NETWORK
from train.predict.ensemble import Ensemble

_AUGMENTATIONS = {
    "rotation": ("rotate", "turn"),
    "scaling": ("scale",),
    "deformation": ("deform",),
    "cropping": ("crop",),
    "noise": ("noise",),
    "outliers": ("outliers",),
    "blur": ("blur",),
    "low resolution": ("low_resolution",),
    "bias fields": ("bias_field",),
    "ghosting": ("ghosting",),
    "changes of intensity": ("tissue", "brightness", "contrast", "gamma", "inverted_gamma"),
}
_OPTIMISERS = {"muon": "Muon (AdamW for all but the kernels)", "adamw": "AdamW"}
_LOSSES = {
    "dice-ce": "the sum of soft Dice and cross-entropy",
    "weighted": "the sum of soft Dice and a cross-entropy that weighted rare classes more",
    "focal": "the sum of soft Dice and focal cross-entropy",
    "tversky": "the sum of Tversky's loss and cross-entropy",
    "top-k": "the sum of soft Dice and the cross-entropy of the hardest voxels",
}
_NORMALISATIONS = {
    "ct": "clipped and standardised with the data set's statistics",
    "zscore": "standardised scan by scan",
    "zscore_nonzero": "standardised within each scan's non-zero region",
    "none": "left as they were",
}


def methods(ensemble: Ensemble) -> str:
    """Describes the data, the networks, their training and prediction, as plain text."""
    configs = ensemble.configs
    names = _listed([label.name for label in ensemble.targets.labels[1:]])
    subject = "A network was" if len(configs) == 1 else f"{len(configs)} networks were each"
    ours = [config for config in configs if not is_saved(config)]
    release = _each(ours, lambda config: f"voxshard {config.release}".strip())
    tool = f" with {release}" if ours == list(configs) else ""
    cases = ""
    if all(config.training_cases for config in configs):
        cases = f" on {_each(configs, labelled_cases)} labelled cases"
    sentences = [
        f"{subject} trained{tool}{cases} to segment {names}",
        f"Intensities were {_normalisation(ensemble.plan.channels)}",
        f"Scans were resampled to {_each(configs, _spacing)} mm",
        *_shared(configs, _network),
    ]
    if ours:
        sentences.append(f"Training took {_each(ours, _length)}, each of {_each(ours, _batch)}")
        sentences.append(f"The optimiser was {_each(ours, _optimiser)}")
        sentences += _shared(ours, _self_training)
    sentences += [*_shared(configs, _training), *_shared(configs, _prediction)]
    if len(configs) > 1:
        sentences.append("The networks' logits were averaged")
    if ensemble.clean_up:
        sentences.append("Stray components were removed")
    return ". ".join(sentences) + "."


def is_saved(config: RunConfig) -> bool:
    """Tells whether the user's own loop trained the network, so that nothing is known of how."""
    return config.settings.own_network == SAVED_NETWORK


def labelled_cases(config: RunConfig) -> str:
    """Gives the number of training cases. A user's own loop may have left some out."""
    return f"{'up to ' if is_saved(config) else ''}{config.training_cases:,}"


def _each(configs: Sequence[RunConfig], fact: Callable[[RunConfig], str]) -> str:
    """Gives a fact once if the runs agree on it, and else each of theirs."""
    return " or ".join(dict.fromkeys(map(fact, configs)))


def _shared(
    configs: Sequence[RunConfig], of_run: Callable[[RunConfig], Iterable[str]]
) -> list[str]:
    """Gives each sentence once, and says for how many networks it holds unless for all."""
    said = Counter(sentence for config in configs for sentence in of_run(config))
    return [
        sentence if count == len(configs) else f"{sentence} (for {count} of the networks)"
        for sentence, count in said.items()
    ]


def _spacing(config: RunConfig) -> str:
    return sizes_text(config.scale.spacing_mm)


def _normalisation(channels: Sequence[Channel]) -> str:
    texts = [_NORMALISATIONS[channel.normalisation] for channel in channels]
    if len(set(texts)) == 1:
        return texts[0]
    return _listed([f"{text} in {c.name}" for text, c in zip(texts, channels, strict=True)])


def _network(config: RunConfig) -> Iterator[str]:
    settings, network = config.settings, config.settings.network
    is_flat = any(all(kernel[axis] == 1 for kernel in network.kernels) for axis in range(3))
    design = [
        counted(len(network.strides), "stage"),
        f"{network.widths[0]} to {network.widths[-1]} filters",
        *(["a residual encoder"] if network.residual else []),
        *(["a light first stage"] if network.light else []),
        *(["convolutions within slices only"] if is_flat else []),
    ]
    if not settings.own:
        yield f"The architecture was a U-Net with {_listed(design)}"
    elif settings.own.function == SAVED_NETWORK:
        yield "The architecture was the user's own"
    else:
        yield f"The architecture was the user's own, {os.path.basename(settings.own.function)}"
    if settings.covariates:
        yield f"It was conditioned on {_listed(settings.covariates)}"
    if settings.init:
        yield "Its weights started from those of an earlier model"


def _length(config: RunConfig) -> str:
    steps = counted(config.settings.steps or sum(config.settings.pace or ()), "step")
    return f"up to {steps} with early stopping" if config.settings.patience else steps


def _batch(config: RunConfig) -> str:
    count, size = config.settings.patches_per_step, sizes_text(config.settings.patch)
    return f"{count} {'patch' if count == 1 else 'patches'} of {size} voxels"


def _optimiser(config: RunConfig) -> str:
    settings = config.settings
    rate = f"rose to {settings.learning_rate:g} and fell linearly"
    return f"{_OPTIMISERS[settings.optimiser]} with a learning rate that {rate}"


def _self_training(config: RunConfig) -> Iterator[str]:
    if rounds := config.settings.self_training:
        sources = []
        if config.surveyed and config.surveyed.is_scribbled:
            sources.append("the scribbled cases")
        if config.unlabelled_scans:
            sources.append(f"up to {counted(config.unlabelled_scans, 'unlabelled scan')}")
        yield (
            f"From step {rounds.first_step:,} on, {rounds.share:.0%} of the patches were "
            f"model-labelled by self-training on {_listed(sources)}"
        )


def _training(config: RunConfig) -> Iterator[str]:
    settings = config.settings
    if is_saved(config):
        yield "Training ran in the user's own loop, of which nothing was recorded"
        return
    loss = [_LOSSES.get(settings.loss, f"the user's own, {os.path.basename(settings.loss)}")]
    if settings.regions:
        loss.append("on overlapping regions")
    if weights := [f"{weight:g} for {name}" for name, weight in settings.class_weights.items()]:
        loss.append(f"with class weights of {_listed(weights)}")
    if settings.deep_supervision:
        loss.append("with deep supervision")
    yield f"The loss was {', '.join(loss)}"
    if config.partly_labelled or settings.ignore_label:
        yield "What was not annotated counted in no loss"
    kinds = [
        name
        for name, shares in _AUGMENTATIONS.items()
        if any(getattr(settings.augmentation, share) for share in shares)
    ]
    if settings.mirror_axes and settings.augmentation.mirror:
        kinds.insert(0, "mirroring")
    if kinds:
        yield f"Patches were augmented by {_listed(kinds)}"


def _prediction(config: RunConfig) -> Iterator[str]:
    yield "Masks were predicted with overlapping windows and Gaussian weights"
    if config.looks_coarsely_first:
        yield "A first pass at a coarser spacing found the region to segment"
    if config.useful_mirror_axes:
        yield "Mirrored copies were averaged"


def _listed(names: Sequence[str]) -> str:
    *others, last = names or ["nothing"]
    return f"{', '.join(others)} and {last}" if others else last
