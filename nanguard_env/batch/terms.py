"""A simulator's own names for the parts of its observation."""

import dataclasses
from collections.abc import Mapping

from ..faults import Fault, Inspection
from ..spaces import walk

Terms = Mapping[str, list[str]]  # by field, the name of each element along its last axis


def with_terms(found: Inspection, terms: Terms) -> Inspection:
    """The inspection, with the term of each faulty element."""
    shapes = {one.name: one.space.shape for one in walk(found.check.observed, "observation")}

    def named(fault: Fault) -> Fault:
        names, shape = terms.get(fault.field, ()), shapes.get(fault.field) or ()
        if not (fault.index and shape[-1:] == (len(names),)):  # a wrapper may have changed it
            return fault
        return dataclasses.replace(fault, term=names[fault.index[-1]])

    faults, outliers = list(map(named, found.faults)), list(map(named, found.outliers))
    return found._replace(faults=faults, outliers=outliers)
