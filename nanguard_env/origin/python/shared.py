"""Labels go by identity, but one float, such as `np.nan`, can be in use in many places at once."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..source import Site, Source
from . import callees, provenance
from .numbers import CONTAINERS
from .operation import Operation


def is_non_finite(value: Any) -> bool:
    """Whether it is one number, and NaN or an infinity."""
    return issubclass(type(value), float | np.floating) and not math.isfinite(value)


def is_of_class(value: Any, owner: object, site: Site) -> bool:
    """Whether the attribute is a constant of the owner's class."""
    return is_non_finite(value) and getattr(type(owner), _attribute(site), None) is value


def is_librarys_own(number: Any, operation: Operation) -> bool:
    """pandas returns the one `np.nan`, whose label is from wherever else that is used."""
    is_given = any(type(one.value) in CONTAINERS for one in operation.operands)
    is_call = operation.site.kind == "call" and callees.is_math(operation.callee)
    return is_call and not is_given and (number is np.nan or number is math.nan)


def after_naming(earlier: Source | None, constant: Source) -> Source | None:
    """For such as `MISSING`. It gets no copy, since code anywhere may ask whether it `is` that."""
    if earlier is None or earlier.kind == "stored" or earlier.site == constant.site:
        return constant
    is_constant = earlier.kind == "constant"
    return provenance.merged([earlier, constant], all_flow=False) if is_constant else earlier


def after_reading(source: Source | None, site: Site) -> Source | None:
    """A number that the env keeps goes by the latest name and line that it was read with."""
    if source is None or source.kind != "stored" or source.index:
        return source
    holder = source.holder
    if site.kind == "attribute" and not holder.name.endswith(f".{_attribute(site)}"):
        holder = dataclasses.replace(holder, name=site.text)
    return dataclasses.replace(source, read=None, holder=holder, element=holder.name)


def _attribute(site: Site) -> str:
    return site.text.rpartition(".")[2]
