"""What clients may take of the daemon. docs/limits.md lists these beside the jobspec's limits."""

BULK_JOBS = 100_000
BULK_TAGS = 400_000  # tags times jobs
FIT_JOBS = 1_000
FIT_SECONDS = 30  # of CPU
FITS_AT_ONCE = 4  # Each holds a copy of the queue; more wait for their turn.
MANY_IDS = 100_000  # in one call about many jobs
BODY_VALUES = 250_000  # apart from listed jobspecs; more than any valid body has
WAIT_SECONDS = 3600
PAGE_JOBS = 1_000
GROUP_JOBS = 256  # Each try at placing a group places them all.
EVENT_STREAMS = 1024
USERS_EVENT_STREAMS = 256
CHANNELS = 1024
USERS_CHANNELS = 256
CHANNEL_MESSAGE_BYTES = 256 << 10
PING_SECONDS = 10
FILTER_VALUES = 1000
KEEP_ALIVE_SECONDS = 15
DRAIN_REASON = 1_000
CANCEL_MESSAGE = 255  # It is stored twice for each job.
EXTENSION_SECONDS = 10  # of CPU, for finding out whom one request's extensions would delay
TOKEN_LABEL = 255

CONNECTIONS = 4096
OWNERS_CONNECTIONS = 64  # more, on the Unix socket, so that the owner can always get in
HEAD_BYTES = 64 << 10  # the request line and the headers
PIPELINED_REQUESTS = 32

HEAD_SECONDS = 10  # for a TLS handshake too
BODY_BYTES_A_SECOND = 4 << 10
BODY_SILENCE_SECONDS = 30
UNREAD_SECONDS = 60
IDLE_SECONDS = 75  # above the 60 of common proxies, so that it is they who close

# Over all connections together.
HELD_BODY_BYTES = 64 << 20
UNREAD_BYTES = 128 << 20

# For reading all the jobspecs of one body.
DECODE_SECONDS = 30  # of CPU
DECODE_BYTES = 400 << 20
