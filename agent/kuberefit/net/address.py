"""One string with all that a client needs to reach a rendezvous."""

from __future__ import annotations

import base64
import re
import socket
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

from kuberefit.errors import RefitError
from kuberefit.net import credentials
from kuberefit.net.credentials import Access

# As a path, an address has lost one of its slashes.
TOKEN_IN_ADDRESS = re.compile(r"(?<=kuberefit:/)/?([^/@\s]+)@")
MAX_FILE_BYTES = 64 << 10


@dataclass(frozen=True)
class Address:
    """Says where a rendezvous listens, how to recognise it, and which token to show it."""

    host: str
    port: int
    token: str = field(repr=False)
    # The certificate to trust, in PEM. Empty means the authority that follows from the token.
    certificate: bytes = field(default=b"", repr=False)

    @classmethod
    def parse(cls, text: str) -> Address:
        try:
            url = urlsplit(text.strip())
            if url.scheme == "kuberefit" and url.hostname and url.port and url.username:
                url.hostname.encode("idna")  # As the resolver will, which raises for "a..b".
                certificate = base64.urlsafe_b64decode(parse_qs(url.query).get("cert", [""])[0])
                return cls(url.hostname, url.port, unquote(url.username), certificate)
        except ValueError:
            pass
        # The text is not repeated, since it may hold the secret.
        raise RefitError(
            "That is not a rendezvous address. It has the form kuberefit://TOKEN@HOST:PORT, and "
            "comes from Rendezvous.address or `kuberefit rendezvous --address-file`."
        )

    @classmethod
    def read(cls, file: Path) -> Address:
        try:
            with file.open("rb") as opened:
                data = opened.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise ValueError(f"it is over {MAX_FILE_BYTES >> 10} KiB.")
            return cls.parse(data.decode("utf-8-sig"))
        except (OSError, ValueError, RefitError) as error:
            raise RefitError(redacted(f"Cannot use {file}: {error}")) from None

    @property
    def access(self) -> Access:
        return credentials.access_of(self.token)

    @property
    def trusted_certificate(self) -> bytes:
        from kuberefit.net import certificates  # It is slow to import.

        return self.certificate or certificates.authority(self.token)

    def limited_to(self, access: Access) -> Address:
        """Return an address of the same rendezvous that allows no more than `access`."""
        if self.access <= access:
            return self
        token = credentials.weakened(self.token, access)
        return replace(self, token=token, certificate=self.trusted_certificate)

    @property
    def target(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def reveal(self) -> str:
        text = f"kuberefit://{quote(self.token, safe='')}@{self.target}"
        if self.certificate:
            text += "?" + urlencode({"cert": base64.urlsafe_b64encode(self.certificate)})
        return text

    def __str__(self) -> str:
        return f"kuberefit://***@{self.target}"


def redacted(text: str) -> str:
    """Hide the token of any address in a message, as where one was given in place of a file."""
    return TOKEN_IN_ADDRESS.sub("/***@", text)


def facing(address: Address) -> str:
    """Return this host's address on the way to the rendezvous. Nothing is sent to find it."""
    try:
        family, kind, _, _, peer = socket.getaddrinfo(
            address.host, address.port, 0, socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(peer)
            return str(probe.getsockname()[0])
    except OSError:
        # In a pod that starts before its job's Service has a name.
        return socket.gethostbyname(socket.gethostname())
