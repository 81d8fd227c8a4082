"""What is done about a fault: the state that it needs, the rules, counts and messages."""

from . import summary
from .counts import Stats, total
from .event import FaultEvent, Listener
from .news import Inbox, News
from .rules import Response
from .state import AgentState, BatchReturns
