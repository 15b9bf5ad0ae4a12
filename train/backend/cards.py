"""The NVIDIA cards in this machine, as the driver and the PCI bus tell them."""

import csv
import glob
import logging
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from prep.core.advice import as_typed
from train.backend.interface import Backend

logger = logging.getLogger(__name__)

# A broken driver can hang whatever asks it, so it is asked through a process of its own.
_SMI_SECONDS = 10
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


class Card(NamedTuple):
    """Describes one card. A number is None where the driver does not give it."""

    name: str
    driver: str
    total_mib: float | None
    free_mib: float | None
    capability: float | None = None


class Cards(NamedTuple):
    """Holds all that is known of this machine's cards."""

    listed: tuple[Card, ...] = ()
    # What nvidia-smi said, if it is installed and listed no card.
    complaint: str = ""
    # Without a driver there is no nvidia-smi, but the bus still shows the card.
    on_bus: bool = False


def find_cards() -> Cards:
    """Asks nvidia-smi and the PCI bus, without loading a back end."""
    on_bus = _on_bus()
    program = shutil.which("nvidia-smi")
    if not program:
        return Cards(on_bus=on_bus)
    fields = "name,driver_version,memory.total,memory.free"
    complaint = ""
    # Old drivers refuse the whole query if it asks for the compute capability.
    for query in (f"{fields},compute_cap", fields):
        command = [program, f"--query-gpu={query}", "--format=csv,noheader,nounits"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_SMI_SECONDS)
        except subprocess.TimeoutExpired:
            return Cards((), f"nvidia-smi gave no answer in {_SMI_SECONDS} s", on_bus)
        except OSError as error:
            return Cards((), f"nvidia-smi cannot be run: {error.strerror}", on_bus)
        rows = csv.reader(done.stdout.splitlines(), skipinitialspace=True)
        whole = [row for row in rows if len(row) == query.count(",") + 1]
        if whole and not done.returncode:
            cards = (Card(name, driver, *map(_number, rest)) for name, driver, *rest in whole)
            return Cards(tuple(cards), "", on_bus)
        complaint = " ".join((done.stdout + done.stderr).split())
    return Cards((), complaint, on_bus)


def warn_of_unusable_card(backend: Backend) -> None:
    """Logs a warning if the machine has a card and the back end runs on the CPU."""
    if not backend.device.is_gpu and ((cards := find_cards()).listed or cards.on_bus):
        name = cards.listed[0].name if cards.listed else "an NVIDIA card"
        logger.warning(
            f"{name} is present, but {backend.name} does not use it, so this runs on the "
            f"CPU. To see why, run: {doctor_command(backend.name)}"
        )


def doctor_command(backend: str | None) -> str:
    """Returns the command line that checks a back end, for use in messages."""
    return as_typed("voxshard doctor") + (f" --backend {backend.lower()}" if backend else "")


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:  # Such as [N/A].
        return None


def _on_bus() -> bool:
    for folder in map(Path, glob.glob("/sys/bus/pci/devices/*")):
        with suppress(OSError):
            vendor, kind = ((folder / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS):
                return True
    return False
