"""What a fault is, and finding one."""

from .fault import RELABELLED, Fault, Kind, element_name
from .genesis import GenesisAlarm
from .masks import KEY, flat_mask, info_mask, mask_row
from .mujoco import MujocoAlarm
from .numbers import allowing_limit, roomy_limit, size_and_limit
from .scale import Scales, has_blown_up
from .step import Inspection, StandaloneCheck, StepCheck
from .transition import ABSENT, FLAGS, Transition
