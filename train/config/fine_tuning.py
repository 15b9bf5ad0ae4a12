"""Says what a run takes over from the model that `--init` names."""

from collections.abc import Sequence

from prep.core.findings import UsageError, first_few
from prep.core.plan import Label
from prep.sources.spec import folded, is_nameless, plain_key
from train.config.settings import Requested, Settled
from train.config.targets import Targets

_MOST_NAMES = 30


def parent_outputs(targets: Targets, parent: Targets) -> list[int | None]:
    """Returns, for each output, the parent's output that it starts from, if there is one.

    Outputs are matched by name. A label that has no name on one side is matched by its value.
    """
    places: list[int | None] = [None] * len(targets.output_names)

    def match(ours: Sequence[object], theirs: Sequence[object]) -> None:
        free = {key: n for n, key in enumerate(theirs) if n not in places and key is not None}
        for index, key in enumerate(ours):
            if places[index] is None:
                places[index] = free.pop(key, None)

    def value_if_nameless(label: Label) -> int | None:
        return label.value if is_nameless(label.name) or not label.value else None

    for key in (folded, plain_key):
        match(list(map(key, targets.output_names)), list(map(key, parent.output_names)))
    if not (targets.regions or parent.regions):
        match(list(map(value_if_nameless, targets.labels)), parent.values)
        match(targets.values, list(map(value_if_nameless, parent.labels)))
    return places


def carry_over_note(targets: Targets, parent: Targets) -> str:
    """Says which labels carry over from the parent, which are new, and which are dropped."""
    places = parent_outputs(targets, parent)
    ours, theirs = _without_background(targets), _without_background(parent)
    carried = [
        name if name == theirs[place] else f"{theirs[place]} as {name}"
        for index, name in ours.items()
        if (place := places[index]) is not None and place in theirs
    ]
    others = {
        "new, and learned afresh": [name for index, name in ours.items() if places[index] is None],
        "dropped": [name for place, name in theirs.items() if place not in places],
    }
    told = (f"; {what}: {first_few(names, _MOST_NAMES)}" for what, names in others.items() if names)
    return f"Labels that carry over: {first_few(carried, _MOST_NAMES) or 'none'}{''.join(told)}"


def require_same_network(requested: Requested, parent: Settled) -> None:
    """Refuses the settings that would give another network than the parent's weights fit."""
    network = parent.network
    fixed = {
        "filters": network.filters,
        "architecture": "light" if network.light else "full",
        "residual": network.residual,
        "network": network,
    }
    if other := [name for name in fixed if getattr(requested, name) not in (None, fixed[name])]:
        raise UsageError(
            f"--init fixes the network, with {network.filters} filters. Leave out "
            f"{first_few(other)}."
        )


def _without_background(targets: Targets) -> dict[int, str]:
    return {n: name for n, name in enumerate(targets.output_names) if n or targets.regions}
