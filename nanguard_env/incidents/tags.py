"""In a recipe, a dict with one of these keys stands for an argument that is no plain data."""

OBJECT, MEMBER, TABLE = "<object>", "<enum>", "<table>"
