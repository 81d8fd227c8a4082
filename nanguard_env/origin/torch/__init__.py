"""The back end that traces torch's operations. Its modules import torch."""
