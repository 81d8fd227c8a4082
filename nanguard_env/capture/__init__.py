"""What a run keeps so that a fault can be replayed: the env's recipe, its calls and its state."""

from .agents_journal import AgentsJournal, Answers
from .call_sites import TRAINING_CALLS, called_names
from .conditions import raised_at
from .global_generators import GLOBALS, state_of
from .journal import Journal
from .places import SCRIPT_PREFIX, entry_point_of, is_importable
from .recipe import Recipe, significant_wrappers
from .recorder import Recorder, circumstances
