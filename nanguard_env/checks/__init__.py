"""What a fault is, and finding one."""

from .fault import Fault, Kind, element_name
from .masks import KEY, flat_mask, info_mask, mask_row
from .numbers import allowing_limit, roomy_limit, size_and_limit
from .simulator import MujocoAlarm
from .step import Inspection, StandaloneCheck, StepCheck
from .tensors import TensorScreen
from .transition import ABSENT, FLAGS, Transition
