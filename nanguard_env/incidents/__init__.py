"""The journal of an episode, the incident file, and the folder on disk."""

from .batch_journal import BatchJournal
from .folder import Folder, read_folder
from .format import load
from .global_generators import GLOBALS
from .incident import Incident, LearnerResponse, Step, replay_data
from .journal import AgentsJournal, Journal
from .recipe import Recipe, entry_point_of, is_importable, significant_wrappers
from .recorder import Recorder, circumstances
from .recording import FAULTY, Call, Recording
