"""What a traced source tells people."""

import math
import re
from typing import cast

from .. import Origin, OriginKind
from ..source import NAN, Source
from .tracer import FROM_OUTSIDE, level_of

_LARGE_INPUT = 1e6
_RATIO = re.compile(r"(?<![a-z])(log)?ratio|log_?p.*-.*log_?p", re.IGNORECASE)


def root_of(source: Source, has_masks: bool = True) -> Source:
    """The first operation that went wrong. A learner's data has -inf for a mask, on purpose."""
    while (parent := source.parent) is not None and parent.kind != "constant":
        if has_masks and parent.kind == "data" and parent.value == -math.inf:
            break
        source = parent
    return source


def is_overflow(source: Source) -> bool:
    """Whether it came of large inputs, and not of one outside a function's domain."""
    root = root_of(source)
    is_large = any(abs(one) >= _LARGE_INPUT for one in root.operands) or "exp" in root.site.text
    is_domain = level_of(root.value) == NAN and root.parent is None
    return root.kind == "operation" and is_large and not is_domain and 0 not in root.operands


def is_ratio(source: Source) -> bool:
    """Whether it is the exponential that makes PPO's ratio."""
    root = root_of(source)
    says_so = _RATIO.search(root.site.source)
    return root.site.text == "exp" and not root.node and bool(says_so)


def came_from_outside(source: Source) -> bool:
    """Whether the bad value, or the one that led to it, was made by no torch operation."""
    return root_of(source).kind == "data"


def predates_trace(root: Source) -> bool:
    """Whether its value was there before the trace began, so that a longer one may show more."""
    return root.kind == "data" and root.site.text != FROM_OUTSIDE


def origin_of(source: Source, causes: list[str], step: int, in_env: bool = False) -> Origin:
    """Its explanation ends with the causes."""
    root = root_of(source, has_masks=not in_env)
    sentences = [_what(root, "env's step" if in_env else "forward pass")]
    if (given := root.parent) is not None:
        how = "is a constant from" if given.kind == "constant" else "was first seen at"
        sentences.append(f"The {given.value:g} {how} {given.site}.")
    if source is not root and level_of(source.value) == NAN:
        sentences.append(f"It became NaN in `{source.node or source.site.text}`, at {source.site}.")
    site, kind = root.site, cast(OriginKind, root.kind)
    explanation = " ".join(sentences + causes)
    return site.origin(kind, explanation, operation=root.node or site.text, step=step)


def _what(source: Source, within: str) -> str:
    module = f" of {source.site.module}" if source.site.module else ""
    if source.kind == "data":
        return (
            f"No traced operation made the {source.value:g}: it was first seen in this line's data."
        )
    if source.kind == "constant":
        return f"This line{module} has the constant {source.value:g}."
    inputs = " and ".join(f"{value:.4g}" for value in source.operands[:3])
    gave = f"gave {source.value:g}{f' from {inputs}' if inputs else ''}"
    if source.node:
        return f"In the backward pass{module}, `{source.node}` {gave}."
    return f"In the {within}{module}, `{source.site.text}` {gave}."
