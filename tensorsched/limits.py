"""Limits of size and nesting. Each is far above real use; past one we refuse at once."""

STAGES = 10_000
EXPRESSION_DEPTH = 10_000
RANK = 32
# Leaves room for byte offsets, padding and the 48-bit index of a fault report.
TENSOR_ELEMENTS = 2**40
# Loops around one statement, those of the stages it is attached to included.
LOOP_DEPTH = 100
# Loops and branches on traced values around one line of a function.
REGION_DEPTH = 40
# Copies of one statement that unrolled loops may make.
UNROLLED_COPIES = 1_024
# Expression nodes that unrolling may produce for one statement.
UNROLLED_NODES = 200_000
# Terms that one running total takes before it is combined with others, which bounds rounding.
TERMS_IN_A_TOTAL = 4_096
# On a GPU: threads in a block, blocks and tensors in a kernel, and a thread's own memory.
BLOCK_THREADS = 1_024
KERNEL_BLOCKS = 2**31 - 1
KERNEL_TENSORS = 500
PIPELINE_DEPTH = 64
THREAD_BYTES = 1 << 18
# Pairs of an element and an index that a scatter compares in StableHLO.
SCATTER_PAIRS = 2**36
# Versions of one schedule, for different ranges of its sizes.
VERSIONS = 64
TRACE_STEPS = 200_000
# One line of a tuning log: room for the most stages and the longest trace.
LOG_LINE_BYTES = 2**25
# Compiled code on disk. Past this the least recently used entries go.
CACHE_BYTES = 256 << 20
