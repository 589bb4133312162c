"""A rendezvous's secrets, and the files that hold them."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from kuberefit.errors import RefitError
from kuberefit.net import certificates, credentials
from kuberefit.net.credentials import Access
from kuberefit.net.protocol import SERVER_NAME

FILES = ("token", "tls.crt", "tls.key")
MAX_FILE_BYTES = 1 << 16


@dataclass(frozen=True, repr=False)
class Identity:
    """Holds the job's token to steer, and the certificate that clients pin, with its key."""

    token: str
    certificate: bytes
    key: bytes

    @classmethod
    def generate(cls) -> Identity:
        pair = certificates.self_signed(SERVER_NAME, certificates.CERTIFICATE_LIFE)
        return cls(credentials.new_token(), *pair)

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> Identity:
        """Raise ValueError unless the files belong together, as while they are being replaced."""
        token, certificate, key = (files.get(name, b"") for name in FILES)
        public = serialization.load_pem_private_key(key, None).public_key()
        if public != x509.load_pem_x509_certificate(certificate).public_key():
            raise ValueError("tls.key is not the key of tls.crt")
        if not (text := token.decode("utf-8-sig").strip()):
            raise ValueError("the token is empty")
        if (access := credentials.access_of(text)) < Access.STEER:
            raise ValueError(f"the token is only one to {access}")
        return cls(text, certificate, key)

    @classmethod
    def load(cls, folder: Path) -> Identity:
        try:
            return cls.of({name: _read(folder / name) for name in FILES})
        except OSError as error:
            raise RefitError(f"Cannot use {error.filename}: {error.strerror}.") from None
        except (ValueError, TypeError) as error:
            raise RefitError(f"Cannot use the files in {folder}: {error}.") from None

    def save(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_privately(folder / "tls.crt", self.certificate)
        write_privately(folder / "tls.key", self.key)
        write_privately(folder / "token", self.token.encode())


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path.name} has over 64 KiB")
    return content


def write_privately(path: Path, content: bytes) -> None:
    """Replace a file, so that readers see the old or the new, and other users see neither."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
