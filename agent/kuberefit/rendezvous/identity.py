"""A rendezvous's secrets. Clients pin its certificate, so it needs no authority or host name."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kuberefit.wire.protocol import SERVER_NAME


@dataclass(frozen=True, repr=False)
class Identity:
    """The token that clients must show, and the certificate that they expect."""

    token: str
    certificate: bytes
    key: bytes

    @classmethod
    def generate(cls) -> Identity:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
        now = datetime.now(UTC)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=3650))
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        return cls(
            secrets.token_urlsafe(24),
            certificate.public_bytes(pem),
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        )

    @classmethod
    def load(cls, folder: Path) -> Identity:
        return cls(
            (folder / "token").read_text("utf-8-sig").strip(),
            (folder / "tls.crt").read_bytes(),
            (folder / "tls.key").read_bytes(),
        )

    def save(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "tls.crt").write_bytes(self.certificate)
        (folder / "tls.key").write_bytes(self.key)
        (folder / "token").write_text(self.token)
