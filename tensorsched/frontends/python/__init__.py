"""Converts the Python code of a traced function, so that its loops and branches become regions."""
