"""What the Flex Template's launcher runs, with each parameter as `--name=value`.

It has flags of its own because the launcher also passes Beam's, and `--labels` is one of those.
A test holds metadata.json to the flags of `prep`.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib import resources
from typing import Any

import prep
from prep.commands.options import ConvertOptions
from prep.commands.shell import run_command
from prep.core.text import comma_list
from prep.job.options import unknown_arguments

METADATA = resources.files("pipelines.dataflow") / "metadata.json"
IMAGE_PARAMETER = "sdk_container_image"
# The parameters that `prep.convert` knows under another name.
KEYWORDS = {"input": "source", "labels_file": "labels"}
# A keyword's default tells whether its parameter is a switch, a list or a text.
_DEFAULTS = vars(ConvertOptions()) | {"check_only": False}


def main(argv: Sequence[str] | None = None) -> int:
    """Submits the conversion that the parameters describe, and does not wait for it."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_parameters(parser)
    parameters, words = parser.parse_known_args(argv)
    keywords: dict[str, Any] = {
        KEYWORDS.get(name, name): _value(name, text)
        for name, text in vars(parameters).items()
        if text
    }
    keywords.setdefault("source", None)
    # The service may pass flags that this Beam does not know yet.
    unknown = unknown_arguments(words)
    beam_arguments = [word for word in words if word not in unknown]

    def submit() -> int:
        prep.convert(**keywords, beam_arguments=[*beam_arguments, "--no_wait_until_finish"])
        return 0

    return run_command(submit)


def add_parameters(parser: Any, dash: str = "_") -> list[str]:
    """Adds a flag for each conversion parameter to a parser or a group, and returns their names."""
    names = []
    for parameter in json.loads(METADATA.read_bytes())["parameters"]:
        name = parameter["name"]
        if name != IMAGE_PARAMETER:
            names.append(name)
            parser.add_argument(
                f"--{name.replace('_', dash)}",
                required=not parameter.get("isOptional"),
                choices=("true", "false") if _default(name) is False else None,
                help=parameter["helpText"],
            )
    return names


def _default(name: str) -> object:
    return _DEFAULTS[KEYWORDS.get(name, name)]


def _value(name: str, text: str) -> object:
    if name == "test_fraction":
        return float(text)
    if _default(name) is False:
        return text == "true"
    return comma_list(text) if _default(name) == () else text


if __name__ == "__main__":
    sys.exit(main())
