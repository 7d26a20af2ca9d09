"""Computations as versioned JSON, and the keys under which their records are kept."""

from tensorsched.language.serial.decode import from_json, outline
from tensorsched.language.serial.encode import VERSION, to_json, type_text
from tensorsched.language.serial.keys import family_of, key_of

__all__ = ["VERSION", "family_of", "from_json", "key_of", "outline", "to_json", "type_text"]
