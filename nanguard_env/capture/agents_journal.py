"""The journal of an env with several agents."""

import struct
from collections.abc import Hashable

from ..faults import ABSENT, Inspection, Transition
from ..incidents.recording import FAULTY
from ..values import Form, Packed, join, pack, plain_key
from .journal import Journal, LeadUp

Answers = dict[Hashable, tuple[Packed, float | None]]
"""By agent, its observation or NONE, and its reward or None."""
_Layout = tuple[list[Hashable], Form, Form]  # the agents' order, and the forms of a call
_MAX_LAYOUTS = 32
_pack_float = struct.Struct("<d").pack


class AgentsJournal(Journal):
    """Its actions are dicts by agent, and its observations dicts of (observation, reward)."""

    _has_new_forms = True

    def __init__(self, env: object, max_mb: float) -> None:
        super().__init__(env, max_mb)
        self._layouts: dict[Hashable, _Layout] = {}  # by the agents and forms of a call

    def add_inspected(self, action: Packed, inspections: list[Inspection]) -> None:
        answers: Answers = {}
        for one in inspections:
            reward = None if one.raw.reward is ABSENT else one.logged_reward
            answers[one.raw.agent] = one.observation, reward
        faulty = any(one.faults or one.outliers for one in inspections)
        ended = FAULTY if faulty else any(one.raw.ended for one in inspections)
        self.add_answers(action, answers, ended)

    def add_answers(self, action: Packed, answers: Answers, ended: int) -> None:
        """Note a call, from what each agent got."""
        like: list[Hashable] = [action[0]]
        datas = {}
        for agent, ((form, data), pay) in answers.items():
            like += agent, form, pay is None
            datas[agent] = data if pay is None else data + _pack_float(pay)
        layout = self._layouts.get(key := tuple(like)) or self._lay_out(key, action, answers)
        order, action_form, form = layout
        self.add(
            (action_form, action[1]), (form, b"".join(map(datas.__getitem__, order))), 0.0, ended
        )

    def _lay_out(self, like: Hashable, action: Packed, answers: Answers) -> _Layout:
        """Like calls share their forms."""
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        order = sorted(answers, key=str)  # the env may go by a set
        returned = join(order, [_packed(*answers[agent]) for agent in order])
        self._make_room_for([*action, *returned])
        return self._layouts.setdefault(like, (order, action[0], returned[0]))

    def _do_chores(self) -> None:
        if len(self._entries) >= self._capacity:  # which is about to be set from one call alone
            self._layouts.clear()
        super()._do_chores()

    def lead_up(self, whose: Transition) -> LeadUp:
        agent, calls = plain_key(whose.agent), super().lead_up(whose)
        return [((a or {}).get(agent), *got.get(agent, (None, None))) for a, got, _ in calls]


def _packed(observation: Packed, reward: float | None) -> Packed:
    form, data = pack(reward)
    return ("tuple", (observation[0], form)), observation[1] + data
