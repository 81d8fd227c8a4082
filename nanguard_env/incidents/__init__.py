"""The journal of an episode, the incident file, and the folder on disk."""

from .batch_journal import BatchJournal
from .call_sites import TRAINING_CALLS, called_names
from .command import env_target, quoted
from .conditions import raised_at
from .folder import Folder, read_folder, temporary_folder
from .format import load, private_file
from .global_generators import GLOBALS, state_of
from .incident import Incident, LearnerResponse, Step, is_local, replay_data
from .journal import AgentsJournal, Journal
from .origin import Origin, OriginKind
from .places import SCRIPT_PREFIX, entry_point_of, is_importable
from .recipe import Recipe, significant_wrappers
from .recorder import Recorder, circumstances
from .recording import FAULTY, Call, Recording, is_same
from .redaction import PRIVATE, is_withheld, without_message
from .user_code import UserCode, is_library
