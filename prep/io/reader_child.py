"""The process in which GDCM or ITK reads files: a script that imports nothing of voxshard."""

import ctypes
import faulthandler
import importlib
import os
import pickle
import re
import sys
from contextlib import suppress
from typing import IO, Any

import numpy as np
import psutil

# The memory allowed beyond four times the voxels that the header gives.
_SPARE_BYTES = 1 << 29


def _jpeg_frame(gdcm: Any, path: str) -> np.ndarray:
    """Decodes the one frame of a DICOM file."""
    reader = gdcm.ImageReader()
    reader.SetFileName(path)
    if not reader.Read():
        raise ValueError("GDCM cannot parse it")
    decoder = gdcm.ImageChangeTransferSyntax()
    decoder.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.ExplicitVRLittleEndian))
    decoder.SetInput(reader.GetImage())
    if not decoder.Change():
        raise ValueError("GDCM cannot decode it")
    image = decoder.GetOutput()
    # `GetBuffer` would pass the bytes through text, which takes as long as decoding them.
    start = image.GetDataElement().GetByteValue().GetVoidPointer()
    content = ctypes.string_at(int(start), image.GetBufferLength())
    layout = image.GetPixelFormat()
    stored = np.frombuffer(content, layout.GetScalarTypeAsString().lower())
    # Some decoders leave the sign unextended.
    unused_bits = layout.GetBitsAllocated() - layout.GetBitsStored()
    return stored << unused_bits >> unused_bits


def _metaimage(sitk: Any, path: str, with_voxels: bool) -> tuple[dict[str, Any], Any]:
    """Returns the header's facts, or else the image."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(path)
    if with_voxels:
        return {}, reader.Execute()
    reader.ReadImageInformation()
    kind = reader.GetPixelID()
    return {
        "size": reader.GetSize(),
        "components": reader.GetNumberOfComponents(),
        "kind": sitk.GetPixelIDValueAsString(kind),
        "value_bytes": sitk.Image([1, 1], kind).GetSizeOfPixelComponent(),
        "direction": reader.GetDirection(),
        "spacing": reader.GetSpacing(),
        "origin": reader.GetOrigin(),
    }, None


def _limit_memory(size: int) -> None:
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit.
        import resource

        most = psutil.Process().memory_info().vms + 4 * size + _SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _send_answer(answers: IO[bytes], library: Any, path: str, size: int, seconds: float) -> None:
    # This timer needs no interpreter, so it ends a hang in native code too.
    faulthandler.dump_traceback_later(seconds, exit=True)
    facts: dict[str, Any] = {}
    voxels = None
    try:
        if library.__name__ == "gdcm":
            voxels = _jpeg_frame(library, path)
        else:
            facts, image = _metaimage(library, path, size > 0)
            # A view, which is valid while `image` lives.
            voxels = None if image is None else library.GetArrayViewFromImage(image)
    except Exception as error:
        # The last line is the cause; those before it locate ITK's own source.
        last = (str(error).strip() or type(error).__name__).splitlines()[-1]
        facts = {"error": re.sub(r"\(0x[0-9a-f]+\)", "", last)}
    faulthandler.cancel_dump_traceback_later()
    if voxels is None:
        pickle.dump(facts, answers)
    else:
        pickle.dump({"shape": voxels.shape, "dtype": voxels.dtype.str}, answers)
        answers.write(voxels.data)
    answers.flush()


def main() -> None:
    """Loads the library that is named, and answers requests until standard input is closed."""
    # GDCM would take a user's module of this name for one of Python 2's, and fail.
    sys.modules["dl"] = None  # type: ignore[assignment]
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    library = importlib.import_module(sys.argv[1])
    requests = os.fdopen(0, "rb")
    # The libraries print their complaints, and those must not get into the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    pickle.dump("ready", answers)
    answers.flush()
    while requests.peek(1):
        paths, size, seconds = pickle.load(requests)
        _limit_memory(size)
        for path in paths:
            _send_answer(answers, library, path, size, seconds)


if __name__ == "__main__":
    main()
