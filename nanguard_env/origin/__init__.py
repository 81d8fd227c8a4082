"""Finding the line that first made a bad value. Each back end is loaded when it is first used."""

from .origin import Origin, OriginKind, brief, unknown
