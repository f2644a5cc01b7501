"""The stated limits on a program. Each keeps a mistake from costing minutes or gigabytes."""

FILE_BYTES = 256 * 1024
NESTING = 100  # of brackets, operators and blocks, within one definition
NAME_CHARACTERS = 200
PARAMETERS = 256  # of one kernel or helper, counting its constants and outputs
TENSOR_AXES = 16
GRID_AXES = 16
SCHEDULE_LINES = 256  # of one schedule, counting those that it extends
IMPORT_DEPTH = 32
CALL_DEPTH = 32
STEPS = 100_000  # expressions and statements, once every helper is inlined
OPERATIONS = 20_000  # of the IR that those make
TILE_ELEMENTS = 2**20
TILE_AXES = 8
HISTOGRAM_BINS = 1024
CONSTANT_BITS = 256
TUPLE_ITEMS = 1024  # counting those of nested tuples
HOST_OPERATIONS = 1000  # in one dimension, grid bound or `require`
