"""Settles what follows from a user's own network and loss, and tells whether they have changed."""

import logging
from collections.abc import Sequence
from typing import Any

from prep.core.findings import UsageError, first_few
from prep.core.plan import Plan
from train.backend.startup import find_backend
from train.config.covariates import width_of
from train.config.run_folder import RunConfig
from train.config.settings import LOSSES, SAVED_NETWORK, OwnNetwork, Requested, has_same_answers
from train.config.targets import Targets, targets_of
from train.config.user_code import function_named

logger = logging.getLogger(__name__)

_OF_THE_UNET = "filters", "architecture", "residual", "dimensions", "deep_supervision", "stretch"


def own_network_for(
    requested: Requested, plan: Plan, init: RunConfig | None, covariates: int
) -> OwnNetwork | None:
    """Examines the network that the user gave, or takes that of `init`. None means our U-Net."""
    inherited = init.settings.own if init else None
    outputs = len(targets_of(plan, requested.ignore_label, requested.regions).output_names)
    check_own_code(requested, init)
    if requested.own_network:
        own = _examined(requested.own_network, plan, outputs, covariates)
    elif init and inherited:
        sizes = len(init.plan.channels), len(init.targets.output_names)
        if sizes != (len(plan.channels), outputs):
            raise _needs_function(inherited, "other channels or labels")
        own = inherited
    else:
        return None
    # A run's config.json has them all, beside the `network` that stood in for the estimates.
    unused = [name for name in _OF_THE_UNET if getattr(requested, name)]
    if unused and not requested.network:
        logger.warning(f"{first_few(unused)} would set the built-in network, and is not used.")
    return own


def check_own_code(requested: Requested, init: RunConfig | None) -> None:
    """Imports the user's functions, and checks that `init` goes with them. It needs no data."""
    inherited = init.settings.own if init else None
    if requested.own_network and init and not inherited:
        raise UsageError("--init has the built-in network, and fixes it. Leave out --network.")
    if inherited and not (inherited.description or requested.own_network):
        raise _needs_function(inherited, "layers of its own")
    for name in (requested.own_network, requested.loss):
        if name and name not in LOSSES:
            find_backend()  # Before the user's module loads Keras without our defaults.
            function_named(name)


def _needs_function(parent: OwnNetwork, why: str) -> UsageError:
    was = "" if parent.function == SAVED_NETWORK else f" That was {parent.function}."
    return UsageError(
        f"the network of --init has {why}, so only its function can build it.{was} If you trust "
        "that code, give it as --network."
    )


def own_choices(requested: Requested, targets: Targets, own: OwnNetwork | None) -> dict[str, Any]:
    """Checks the loss and its weights, and returns the settings that the user's code decides."""
    targets.output_weights(requested.class_weights)
    return {"own": own, "loss_answers": _loss_answers(requested.loss, targets)}


def changed_code(config: RunConfig) -> list[str]:
    """Describes each of the run's functions that no longer computes what it did."""
    settings, targets = config.settings, config.targets
    answers: list[tuple[str, Sequence[float], Sequence[float]]] = [
        (settings.loss, settings.loss_answers, _loss_answers(settings.loss, targets))
    ]
    if settings.own and settings.own_network:
        outputs, covariates = len(targets.output_names), width_of(config.encoding)
        now = _examined(settings.own_network, config.plan, outputs, covariates)
        old = settings.own.answers if settings.own.function == now.function else ()
        answers.append((now.function, old, now.answers))
    return [f"{name} has changed" for name, old, new in answers if not has_same_answers(old, new)]


def _examined(name: str, plan: Plan, outputs: int, covariates: int) -> OwnNetwork:
    find_backend()
    from train.model.probe import examine_network

    return examine_network(name, len(plan.channels), outputs, covariates)


def _loss_answers(name: str, targets: Targets) -> tuple[float, ...]:
    if name in LOSSES:
        return ()
    backend = find_backend()
    from train.model.other_losses import loss_named
    from train.model.probe import examine_loss

    return examine_loss(name, loss_named(name), targets, backend.gradients)
