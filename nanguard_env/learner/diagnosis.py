"""What the learner's guard does once something is wrong: it looks for the cause, and tells it."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..death.verdict import Death
from ..faults import Fault, Kind
from ..incidents import LearnerResponse
from ..origin import Origin, brief
from ..origin.torch.hunt import Hunt
from ..origin.torch.wording import came_from_outside, origin_of, predates_trace, root_of
from ..readable import printable
from .announcer import Announcer, worded
from .evidence import Evidence

_SKIPPED = "The update was skipped, and more like it are counted."
_UNDONE = "The update was undone, and more like it are counted as skipped."
_UNDONE_TOO_OFTEN = (
    "{skips} recent updates were undone or skipped, so the run stops here, with finite weights."
)
_TRACING = "The next updates are traced, and are slower, until one shows the line that made it."
_STOPPED = (
    "{skips} recent updates were skipped, and skipping never recovers, so the run stops here, "
    "before any such gradient reaches the weights."
)
_DEATH = "the run is dying of bad numbers"
_FINITE_PASS = "The policy's input and weights were finite."
_UNKNOWN = "No figure points to a cause. torch.autograd.set_detect_anomaly(True) may show the line."


class Diagnosis:
    """One for each learner."""

    def __init__(self, evidence: Evidence, announcer: Announcer) -> None:
        self.evidence, self._announcer = evidence, announcer
        self.hunt = Hunt()
        self.said: set[str] = set()  # the fields of warnings, and the kinds of bad gradient
        self._origin: Origin | None = None
        self._is_sure = False  # of a cause that needs no trace

    @torch.compiler.disable  # a compiled step cannot trace the writing of a file
    def warn_once(self, fault: Fault, advice: str = "", causes: Sequence[str] = ()) -> None:
        """Of something that is no bad gradient."""
        if fault.field not in self.said:
            self.said.add(fault.field)
            if not causes:  # a spread that has left its range is a cause in itself
                self._announcer.name_causes(f"{fault.detail[0].upper()}{fault.detail[1:]}.")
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
            self.hunt.end()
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

    def bad_write(self, undone: Death, update: int, fatal_skips: int) -> None:
        """The trainer's own write to its weights was undone. With `fatal_skips`, it raises."""
        fault = Fault("nan", "state", detail="an update spoilt the weights", step=update)
        if fatal_skips:
            advice = _UNDONE_TOO_OFTEN.format(skips=fatal_skips)
            self._announce(fault, [], advice, "raised", undone.suspect)
        elif "write" not in self.said:
            self.said.add("write")
            self._announce(fault, [], _UNDONE, "skipped", undone.suspect)

    def crash(self, death: Death, update: int) -> None:
        """The trainer is dying of bad numbers."""
        causes, origin = self._causes_of(death, update)
        kind: Kind = "magnitude" if death.has_finite_pass and not origin else "nan"
        fault = Fault(kind, "input" if death.input else "output", detail=_DEATH, step=update)
        self._announce(
            fault, causes, _FINITE_PASS if death.has_finite_pass else "", "warned", origin
        )

    def describe(self, death: Death) -> str:
        """The same verdict as text, for a process that is exiting."""
        causes, origin = self._causes_of(death, 0)
        symptom = f"{_DEATH}. Verdict: {self.evidence.verdict(death.env)}."
        return printable(
            worded(causes, origin, symptom, _FINITE_PASS if death.has_finite_pass else "")
        )

    def _causes_of(self, death: Death, update: int) -> tuple[list[str], Origin | None]:
        sure = self.evidence.sure_cause() or self.evidence.state.spoilt_buffer()
        if sure := death.input or sure or death.weights:
            return [sure], death.suspect
        causes = self.evidence.causes(death.source, False)
        if death.source is None:
            return causes, None if causes else death.suspect
        return [], origin_of(death.source, causes, update)

    def _read_trace(self, fault: Fault, gradients: list[Tensor]) -> None:
        tracer, is_new = self.hunt.tracer, self._origin is None
        source = tracer and tracer.source_of(gradients)
        root = source and root_of(source)
        kind = "inf" if root and math.isinf(root.value) else fault.kind
        suspect = self.hunt.suspect("nan" if root and math.isnan(root.value) else kind)
        if suspect and (came_from_outside(source) if source else is_new):
            causes = self.evidence.causes(source, False) if source else []
            explanation = " ".join([suspect.explanation, *causes])
            origin = dataclasses.replace(suspect, explanation=explanation)  # torch only took it in
        elif source and root and (is_new or not predates_trace(root)):
            self.hunt.pause()
            origin = origin_of(source, self.evidence.causes(source, False, tracer), fault.step)
        else:
            return
        if root and (origin.kind == "suspect" or not predates_trace(root)):
            self.hunt.end()
        is_told = self._origin is not None and brief(self._origin) == brief(origin)
        self._origin = origin
        if not is_told:
            self._announcer.add_origin(f"{fault.detail} at update {fault.step:,}.", origin)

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
        symptom = f"{fault.detail} {when}. Verdict: {self.evidence.verdict()}."
        fault = dataclasses.replace(fault, detail=symptom)
        self._announcer.announce(fault, advice, response, causes, origin)
