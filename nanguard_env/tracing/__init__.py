"""The torch tracer, for a learner and for a simulator. Its modules import torch."""
