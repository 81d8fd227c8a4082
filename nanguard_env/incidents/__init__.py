"""The incident file, and the folder on disk."""

from .command import env_target, quoted
from .folder import Folder, read_folder, temporary_folder
from .format import load, private_file
from .incident import Incident, LearnerResponse, Step, is_local, replay_data
from .recording import FAULTY, Call, Recording, is_same
from .redaction import PRIVATE, is_withheld, without_message
