"""What the Flex Template's launcher runs, with each parameter as `--name=value`.

It has flags of its own because the launcher also passes Beam's, and `--labels` is one of those.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib import resources
from typing import Any

import prep
from prep.console import Flags, comma_list, run_command
from prep.job.options import unknown_arguments

METADATA = resources.files("pipelines.dataflow") / "metadata.json"
IMAGE_PARAMETER = "sdk_container_image"
_LISTS = ("modality", "image_patterns", "drop_columns", "series", "accept", "exclude")
_SWITCHES = ("align", "replan", "overwrite", "check_only")
_KEYWORDS = {"input": "source", "labels_file": "labels"}


def add_parameters(parser: Flags, dash: str = "_") -> list[str]:
    """Adds a flag for each of conversion's parameters in the metadata, and returns their names."""
    parameters = json.loads(METADATA.read_bytes())["parameters"]
    own = [one for one in parameters if one["name"] != IMAGE_PARAMETER]
    for one in own:
        parser.add_argument(
            f"--{one['name'].replace('_', dash)}",
            required=not one.get("isOptional"),
            choices=("true", "false") if one["name"] in _SWITCHES else None,
            help=one["helpText"],
        )
    return [one["name"] for one in own]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_parameters(parser)
    options, rest = parser.parse_known_args(argv)
    keywords: dict[str, Any] = {
        _KEYWORDS.get(name, name): _value(name, text)
        for name, text in vars(options).items()
        if text
    }
    # The service may pass flags that this Beam does not know yet.
    unknown = unknown_arguments(rest)
    rest = [*(word for word in rest if word not in unknown), "--no_wait_until_finish"]

    def submit() -> int:
        prep.convert(**keywords, beam_arguments=rest)
        return 0

    return run_command(submit)


def _value(name: str, text: str) -> object:
    return comma_list(text) if name in _LISTS else text == "true" if name in _SWITCHES else text


if __name__ == "__main__":
    sys.exit(main())
