"""The join secret, and the two CURVE key pairs that follow from it."""

import hashlib
from functools import cache
from typing import NamedTuple

from zmq import curve_public
from zmq.utils import z85


class Pair(NamedTuple):
    public: bytes  # both in Z85
    secret: bytes


class Keys(NamedTuple):
    hub: Pair
    agent: Pair


@cache
def derive(secret: str) -> Keys:
    # Whoever overhears a handshake can try guesses against it, so each must be costly.
    seed = hashlib.scrypt(
        secret.encode(errors="surrogateescape"), salt=b"skerry join", n=1 << 14, r=8, p=1
    )
    return Keys(_pair(seed[:32]), _pair(seed[32:]))


def _pair(seed: bytes) -> Pair:
    secret: bytes = z85.encode(seed)
    return Pair(curve_public(secret), secret)
