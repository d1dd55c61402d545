"""The limits on a control stream, which bound the time and the memory that reading one takes."""

MAX_STREAM_BYTES = 2_000_000
MAX_PROBLEM_COUNT = 100
MAX_STATEMENT_LENGTH = 20_000  # Characters, with the continuation lines.
MAX_NESTING_DEPTH = 50  # Of IF and DO WHILE blocks.
MAX_THETA_COUNT = 1_000
MAX_MATRIX_SIZE = 200  # The number of ETAs, and of EPSs.
MAX_ARRAY_SIZE = 1_000  # The elements that a variable subscript can select.
MAX_CLASS_COUNT = 30  # NSPOP
MAX_LOOP_ITERATIONS = 1_000  # If the data determine the count.
MAX_SYMBOLIC_LOOP_ITERATIONS = 100  # If the count depends on parameters, random numbers or retained variables.
MAX_OPERATION_COUNT = 300_000  # In one pass over the code, with its loops unrolled.
