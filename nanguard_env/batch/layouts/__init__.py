"""One layout for each way in which a library arranges what a batch returns."""
