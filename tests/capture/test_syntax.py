from nanguard_env.capture.syntax import definitions_in


def test_a_file_that_is_nested_too_deeply_has_no_definitions():
    assert set(definitions_in("TOTAL = x + x")) == {"TOTAL"}
    assert definitions_in("TOTAL = " + " + ".join("x" * 1500)) == {}
