"""A rendezvous's secrets. Clients pin its certificate, so it needs no authority or host name."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kuberefit.errors import RefitError
from kuberefit.net.protocol import SERVER_NAME

FILES = ("token", "tls.crt", "tls.key")


@dataclass(frozen=True, repr=False)
class Identity:
    """The token that clients must show, and the certificate that they expect."""

    token: str
    certificate: bytes
    key: bytes

    @classmethod
    def generate(cls) -> Identity:
        return cls(secrets.token_urlsafe(24), *self_signed(SERVER_NAME, timedelta(days=3650)))

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> Identity:
        """Raises ValueError unless they belong together, as while they are being replaced."""
        token, certificate, key = (files.get(name, b"") for name in FILES)
        public = serialization.load_pem_private_key(key, None).public_key()
        if public != x509.load_pem_x509_certificate(certificate).public_key():
            raise ValueError("tls.key is not the key of tls.crt")
        if not (text := token.decode("utf-8-sig").strip()):
            raise ValueError("the token is empty")
        return cls(text, certificate, key)

    @classmethod
    def load(cls, folder: Path) -> Identity:
        try:
            return cls.of({name: (folder / name).read_bytes() for name in FILES})
        except OSError as error:
            raise RefitError(f"Cannot use {error.filename}: {error.strerror}.") from None
        except (ValueError, TypeError) as error:
            raise RefitError(f"Cannot use the files in {folder}: {error}.") from None

    def save(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "tls.crt").write_bytes(self.certificate)
        (folder / "tls.key").write_bytes(self.key)
        (folder / "token").write_text(self.token)


def self_signed(host: str, life: timedelta) -> tuple[bytes, bytes]:
    """A certificate and its key, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    # Clients go by the other name. OpenSSL tries only one of the trusted that share this one.
    common_name = f"kuberefit {secrets.token_hex(8)}"
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + life)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return (
        certificate.public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain),
    )
