"""The bounds on what a jobspec, or one of Flux's small formats, may hold; schema.json has more.

Each lies well above real use, and past it the refusal is quick. docs/limits.md lists them.
"""

DOCUMENT_BYTES = 16 << 20
DOCUMENT_VALUES = 2_000_000  # a document may hold many jobspecs
YAML_BYTES = 256 << 10  # YAML is read about a hundred times slower than JSON
YAML_VALUES = 20_000  # with aliases expanded
NESTING = 64  # lists and mappings inside each other
VALUES = 100_000  # in one jobspec
FAULTS = 20  # reported at once

VERTICES = 256
RESOURCE_DEPTH = 16
COUNT = 1 << 50  # room for memory in bytes, yet exact as a JSON number
COUNT_RUNS = 1024  # in a list of counts
TASKS = 1 << 20
DURATION = 100 * 365 * 86400
CONSTRAINT_TERMS = 1024
CONSTRAINT_CHARACTERS = 100_000  # over all its values

NAME_LENGTH = 255  # of a job, label, type, host or property
PATH_BYTES = 4095  # Linux's PATH_MAX, less the closing NUL
PATH_COMPONENT_BYTES = 255
ARGUMENT_BYTES = (128 << 10) - 1  # Linux's MAX_ARG_STRLEN, less the closing NUL

IDS = 1 << 20  # in one idset, and the highest id in a mask
HOSTS = 1 << 18  # in one hostlist or constraint, and the highest rank that a constraint names
CPU_NUMBER = 8191  # the highest that Linux can be built for
AFFINITY_MAP_IDS = 1 << 14  # over all its entries
PORTS = 16  # of one job
FILES = 4096  # as in schema.json
KEEP_PATTERNS = 256
RETRIES = 1000
RETRY_DELAY = 7 * 86400  # seconds

# The limits of a process that a job may set. That on file locks is taken: it marks a job's tasks.
RLIMITS = frozenset(
    {"as", "core", "cpu", "data", "fsize", "memlock", "msgqueue", "nice", "nofile", "nproc"}
    | {"rss", "rtprio", "rttime", "sigpending", "stack"}
)
