"""What a run keeps so that a fault can be replayed: the env's recipe, its calls and its state."""

from .call_sites import TRAINING_CALLS, called_names
from .conditions import raised_at
from .global_generators import GLOBALS, state_of
from .journal import AgentsJournal, Answers, Journal
from .places import SCRIPT_PREFIX, entry_point_of, is_importable
from .recipe import Recipe, significant_wrappers
from .recorder import Recorder, circumstances
