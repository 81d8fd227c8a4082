"""One look at a run that is dying of bad numbers, whichever library runs it."""
