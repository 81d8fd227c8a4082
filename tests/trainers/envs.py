from ..helpers import Scripted, bad


class Glitchy(Scripted):
    def __init__(self):
        super().__init__({3: bad()})
