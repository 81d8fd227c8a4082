"""The guard of a torch learner, whichever trainer runs it. Its modules import torch."""
