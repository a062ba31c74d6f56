"""What clients may take of the daemon. docs/limits.md lists these beside the jobspec's limits."""

BULK_JOBS = 100_000
BULK_TAGS = 400_000  # tags times jobs
FIT_JOBS = 1_000
FIT_SECONDS = 3  # of CPU, in which nothing else may change the cluster
DRAIN_REASON = 1_000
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
