"""Limits of an ONNX model. Past one we refuse at once."""

# Operators as they are defined up to this opset are known. Newer definitions are not guessed at.
NEWEST_OPSET = 29
# Before this opset, broadcasting and inference mode meant other things.
OLDEST_OPSET = 7
# Subgraphs and function calls inside one another.
NESTING = 32
# Nodes, with every call of a function and every trip of an unrolled loop written out.
NODES = 200_000
# Of a loop that is unrolled.
TRIPS = 1_024
# Elements of an input that the code is specialised on.
SPECIALISED_ELEMENTS = 64
