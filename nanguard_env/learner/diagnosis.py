"""What the learner's guard does once something is wrong: it looks for the cause, and tells it."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ..faults import Fault, Kind
from ..incidents import LearnerResponse
from ..origin import Origin
from ..origin.source import Source
from ..origin.torch.hunt import Hunt
from ..origin.torch.wording import origin_of, predates_trace, root_of
from .announcer import Announcer
from .evidence import Evidence
from .log_std import LogStd

_SKIPPED = "The update was skipped, and more like it are counted."
_TRACING = "The next updates are traced, and are slower, until one shows the line that made it."
_STOPPED = (
    "{skips} recent updates were skipped, and skipping never recovers, so the run stops here, "
    "before any such gradient reaches the weights."
)
_UNKNOWN = "No figure points to a cause. torch.autograd.set_detect_anomaly(True) may show the line."


class Diagnosis:
    """One for each learner."""

    def __init__(self, evidence: Evidence, announcer: Announcer, log_std: LogStd) -> None:
        self.evidence, self._announcer, self._log_std = evidence, announcer, log_std
        self.hunt = Hunt()
        self.said: set[str] = set()  # the fields of warnings, and the kinds of bad gradient
        self._origin: Origin | None = None
        self._is_sure = False  # of a cause that needs no trace

    @torch.compiler.disable  # a compiled step cannot trace the writing of a file
    def warn_once(self, fault: Fault, advice: str = "", causes: Sequence[str] = ()) -> None:
        """Of something that is no bad gradient."""
        if fault.field not in self.said:
            self.said.add(fault.field)
            self._announce(fault, causes, advice, "warned", None)

    @torch.compiler.disable
    def review(self, update: int) -> None:
        """Look at the model's parameters and buffers."""
        state, is_told = self.evidence.state, self._is_sure or "state" in self.said
        if not is_told and (spoilt := state.spoilt_parameter() or state.spoilt_buffer()):
            fault = Fault("nan", "state", detail="the model's state is spoilt", step=update)
            self.warn_once(fault, causes=[spoilt])

    def bad_gradient(self, fault: Fault, gradients: list[Tensor], fatal_skips: int) -> None:
        """With `fatal_skips`, it raises."""
        is_news, overflowed = fault.kind not in self.said, fault.kind == "magnitude"
        self.said.add(fault.kind)
        self._read_trace(fault, gradients)
        self.hunt.pause()
        causes = self._untraced_causes(overflowed) if is_news or fatal_skips else []
        self.review(fault.step)
        if fatal_skips:
            self.hunt.stop()
            advice = _STOPPED.format(skips=fatal_skips)
            advice += "" if causes or self._origin else f" {_UNKNOWN}"
            self._announce(fault, causes, advice, "raised", self._origin)
            return
        is_tracing = not self._is_sure and self.hunt.start()
        if is_tracing and is_news:
            self.evidence.watch_wrappers()
        if is_news:
            advice = f"{_SKIPPED} {_TRACING}" if is_tracing else _SKIPPED
            self._announce(fault, causes, advice, "skipped", self._origin)

    def crash(self, source: Source | None, update: int) -> None:
        """The trainer is dying of its policy's output. Without evidence this says nothing."""
        sure = self.evidence.sure_cause() or self.evidence.state.spoilt_buffer()
        causes = [sure] if sure else self.evidence.causes(source, False)
        origin = origin_of(source, causes, update) if source and not sure else None
        if origin or causes:
            kind: Kind = "nan" if source else "magnitude"
            fault = Fault(kind, "output", detail="the policy's output is invalid", step=update)
            self._announce(fault, [] if origin else causes, "", "warned", origin)

    def _read_trace(self, fault: Fault, gradients: list[Tensor]) -> None:
        tracer = self.hunt.tracer
        if tracer is None or (source := tracer.source_of(gradients)) is None:
            return
        if not predates_trace(root_of(source)):
            self.hunt.end()
        elif self._origin is not None:
            return
        self.hunt.pause()
        causes = self.evidence.causes(source, False, tracer.largest_input)
        self._origin = origin_of(source, causes, fault.step)
        self._announcer.add_origin(f"{fault.detail} at update {fault.step:,}", self._origin)

    def _untraced_causes(self, overflowed: bool) -> list[str]:
        if sure := self.evidence.sure_cause():
            self._is_sure = True
            return [sure]
        return [] if self._origin else self.evidence.causes(None, overflowed)

    def _announce(
        self,
        fault: Fault,
        causes: Sequence[str],
        advice: str,
        response: LearnerResponse,
        origin: Origin | None,
    ) -> None:
        when = f"at update {fault.step:,}" if fault.step else "before the first update"
        sentences = [f"{fault.detail} {when}.", f"Verdict: {self.evidence.verdict()}.", *causes]
        fault = dataclasses.replace(fault, detail=" ".join(sentences).removesuffix("."))
        self._announcer.announce(fault, advice, response, self._log_std.latest, origin)
