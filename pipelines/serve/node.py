"""The DICOM node's work: it segments the spooled series, and sends their results."""

import logging
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from pydicom import dcmread, uid
from pynetdicom import AE
from pynetdicom.status import code_to_category

from pipelines.serve.model_process import ModelProcess, without_identity
from pipelines.serve.series import NodeSettings, Verdict, segment_series
from pipelines.serve.spool import RESULT_FILE, Spool, SpooledSeries, Stage
from prep.core.findings import BadCase, JobError, UsageError, counted

logger = logging.getLogger(__name__)

# A series that may lack slices waits for so many quiet times.
PATIENCE = 15
# A try that ended with the whole server may have been cut short by anything, so it has more.
MOST_CRASHES, MOST_TRIES = 3, 10
# An archive may answer each result by sending its study again, which must come to an end.
MOST_DELIVERIES = 3
_POLL_SECONDS, _RETRY_SECONDS, _CONNECT_SECONDS, _MOST_BACK_OFF_SECONDS = 0.1, 3, 10, 600
_HAS_IT_ALREADY = 0x0111
_SEND_AGAIN = "Send the whole series again."


class Destination(NamedTuple):
    """Where results go."""

    title: str
    host: str
    port: int
    tls: ssl.SSLContext | None = None

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


class Node:
    """Works through a spool in two threads, so that a slow destination holds up no prediction."""

    def __init__(
        self,
        spool: Spool,
        model: ModelProcess,
        settings: NodeSettings,
        title: str,
        destination: Destination,
    ) -> None:
        self.spool, self.destination = spool, destination
        # Why no result can be sent at present.
        self.trouble = ""
        self._model, self._settings = model, settings
        self._entity = AE(title)
        self._entity.connection_timeout = _CONNECT_SECONDS
        self._entity.add_requested_context(uid.RTStructureSetStorage, uid.ImplicitVRLittleEndian)
        for syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
            self._entity.add_requested_context(uid.SegmentationStorage, syntax)
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(step,), daemon=True)
            for step in (self._segment_next, self._send_ready)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Stops, and ends the model's process. What is unfinished goes on at the next start."""
        self._stopping.set()
        self._model.close()
        for thread in self._threads:
            thread.join(_RETRY_SECONDS)
        self._entity.shutdown()

    def _repeat(self, step: Callable[[], float]) -> None:
        """Repeats a step, each time after the seconds that it returns."""
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                pause = step()
            except Exception as error:
                logger.warning(f"The queue is held up, and goes on: {without_identity(error)}.")
                pause = _RETRY_SECONDS

    def _segment_next(self) -> float:
        spool = self.spool
        if not (due := spool.due(Stage.RECEIVED, Stage.WAITING)):
            return _POLL_SECONDS
        series = due[0]
        last_chance = series.heard + PATIENCE * spool.quiet_seconds
        try:
            stage, note, content = self._judge(series, time.monotonic() < last_chance)
            when = last_chance if stage == Stage.WAITING else series.due
            spool.update(series, content, stage=stage, note=note, tries=0, due=when)
        except JobError as error:
            if self._stopping.is_set() or not self._model.is_usable:  # It is not the series' fault.
                spool.update(series, tries=series.tries, due=time.monotonic() + _RETRY_SECONDS)
            else:
                spool.update(series, note=_sentence(str(error)), crashes=series.crashes + 1)
        except OSError:
            spool.update(series, tries=series.tries)
            raise
        return 0

    def _judge(self, series: SpooledSeries, may_wait: bool) -> Verdict:
        """Segments a series, unless its record shows that it is not whole or cannot be done."""
        places = self.spool.places(series)
        if series.used - places:
            if new := (places | series.refused) - series.used:
                outcome = "its result was sent" if series.result else "it was passed over"
                late = f"{counted(len(new), 'more slice')} came after {outcome}"
                return Verdict(Stage.FAILED, f"{late}, so that rested on a part. {_SEND_AGAIN}")
            ending = Stage.DELIVERED if series.result else Stage.PASSED_OVER
            return Verdict(ending, "Some of its slices came again, and were dropped.")
        if lacking := len(series.refused - places):
            cause = f"It lacks {counted(lacking, 'slice')}, refused as damaged or for lack of room."
            return Verdict(Stage.FAILED, f"{cause} {_SEND_AGAIN}")
        if series.crashes >= MOST_CRASHES or series.tries >= MOST_TRIES:
            cause = series.note or "The server ended each time, as when the memory runs out."
            return Verdict(
                Stage.FAILED, f"It was tried {series.tries} times. {cause} {_SEND_AGAIN}"
            )
        self.spool.update(series, tries=series.tries + 1)
        folder = self.spool.folder_of(series)
        try:
            return self._model.call(
                segment_series, folder, self._settings, series.is_open, may_wait
            )
        except BadCase as error:
            return Verdict(
                Stage.FAILED, _sentence(f"{error.finding.cause}. {error.finding.remedy}")
            )
        except UsageError as error:
            return Verdict(Stage.FAILED, _sentence(str(error)))

    def _send_ready(self) -> float:
        if not (ready := self.spool.due(Stage.READY)):
            return _POLL_SECONDS
        title, host, port, tls = self.destination
        try:
            link = self._entity.associate(
                host, port, ae_title=title, tls_args=(tls, host) if tls else None
            )
        except OSError:
            return self._held_up("is not known. Check --send-to")
        if link.is_rejected:
            return self._held_up(f"rejects us. Enter {self._entity.ae_title} there as a sender")
        if link.rejected_contexts and not link.accepted_contexts:
            return self._held_up("takes neither RTSTRUCT nor SEG. Allow those there")
        if not link.is_established:
            return self._held_up("does not answer. Check that it runs, and --send-to")
        self.trouble = ""
        try:
            for series in ready:
                if link.is_established and not self._stopping.is_set():
                    self._send(link, series)
        finally:
            link.release()
        return 0

    def _held_up(self, why: str) -> float:
        trouble = f"The destination {self.destination} {why}. The results are kept until then."
        if trouble != self.trouble:
            logger.warning(trouble)
        self.trouble = trouble
        return _RETRY_SECONDS

    def _send(self, link: Any, series: SpooledSeries) -> None:
        """Sends one result. One that is refused stays, and holds up no other."""
        try:
            result = dcmread(self.spool.folder_of(series) / RESULT_FILE)
            identity = str(result.SOPInstanceUID)
        except Exception:  # Someone has deleted or damaged it.
            self.spool.update(series, stage=Stage.RECEIVED, tries=0)
            return
        deliveries = series.deliveries if identity == series.result else 0
        note = series.note.partition("The destination ")[0].strip()
        if deliveries >= MOST_DELIVERIES:
            note = f"The same result has been sent {deliveries} times, and is not sent again."
            self.spool.update(series, stage=Stage.DELIVERED, note=note)
            return
        try:
            status = link.send_c_store(result).get("Status")
            answer = "gave no answer" if status is None else f"answered with status {status:04X}"
        except ValueError:
            status, answer = None, f"does not take {result.Modality}, which --format chooses"
        if status in (0, _HAS_IT_ALREADY) or (status and code_to_category(status) == "Warning"):
            note += f" The destination {answer}, and has stored it." if status else ""
            sent: dict[str, Any] = {"result": identity, "deliveries": deliveries + 1}
            self.spool.update(series, stage=Stage.DELIVERED, note=note.strip(), tries=0, **sent)
        else:
            note += f" The destination {answer}. See its log. The result is sent again later."
            due = time.monotonic() + min(2**series.tries, _MOST_BACK_OFF_SECONDS)
            self.spool.update(series, note=note.strip(), tries=series.tries + 1, due=due)


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
