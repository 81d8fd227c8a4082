from nanguard_env.patches import wrap_for


class Library:
    def answer(self):
        return 1


def doubled(method):
    return lambda self: 2 * method(self)


def test_a_method_is_wrapped_once_and_restored_when_its_last_user_lets_go():
    original, first, second = Library.answer, Library(), Library()
    let_go = wrap_for(first, Library, "answer", doubled)
    wrap_for(second, Library, "answer", doubled)
    assert first.answer() == 2
    let_go()
    let_go()
    assert first.answer() == 2
    del second
    assert Library.answer is original
