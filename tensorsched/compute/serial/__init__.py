"""Computations as versioned JSON, and the keys under which their records are kept."""

from tensorsched.compute.serial.decode import from_json, outline
from tensorsched.compute.serial.encode import VERSION, to_json, type_text
from tensorsched.compute.serial.keys import family_of, key_of

__all__ = ["VERSION", "family_of", "from_json", "key_of", "outline", "to_json", "type_text"]
