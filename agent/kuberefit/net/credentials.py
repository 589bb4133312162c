"""A job's three tokens: to read, to publish and to steer.

Only the token to steer is stored. The token to publish is a one-way function of it, and the token
to read is one of that. So whoever has a token can hand on a weaker one, and no stronger.

Whoever sees something that was derived from a token, such as an in-process rendezvous's
certificate, can test guesses of that token offline. A short token is therefore stretched first.
"""

import hashlib
import hmac
import re
import secrets
from enum import IntEnum
from functools import lru_cache

# That of a token that kuberefit makes, which has 192 random bits.
TOKEN_LENGTH = 32


class Access(IntEnum):
    """What a token allows. Each level includes those below it."""

    READ = 1
    PUBLISH = 2
    STEER = 3

    def __str__(self) -> str:
        return self.name.lower()


def new_token() -> str:
    return secrets.token_urlsafe(TOKEN_LENGTH * 3 // 4)


def access_of(token: str) -> Access:
    """Return what a token allows, going by its form. Only the rendezvous knows if it is valid."""
    derived = re.fullmatch(r"(read|publish)\.[0-9a-f]{64}", token)
    return Access[derived[1].upper()] if derived else Access.STEER


def weakened(token: str, access: Access) -> str:
    """Return the same job's token for `access`, or `token` itself if that allows no more."""
    while (level := access_of(token)) > access:
        lower = Access(level - 1)
        token = f"{lower}.{derive(token, str(lower)).hex()}"
    return token


def derive(token: str, purpose: str) -> bytes:
    """Return a key of 32 bytes that tells nothing of the token, or of its keys for other uses."""
    return hmac.digest(_stretched(token), purpose.encode(), "sha256")


@lru_cache(maxsize=32)
def _stretched(token: str) -> bytes:
    if len(token) >= TOKEN_LENGTH:
        return token.encode()
    # Each guess costs 128 MiB. The salt is fixed, since the token is all that both ends know.
    return hashlib.scrypt(token.encode(), salt=b"kuberefit", n=1 << 17, r=8, p=1, maxmem=1 << 28)
