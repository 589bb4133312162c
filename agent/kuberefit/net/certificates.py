"""Makes the certificates by which clients know a server. None needs a public authority.

An address that has no certificate implies one: both ends derive an authority from its token.
"""

import secrets
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kuberefit.net.credentials import derive

CERTIFICATE_LIFE = timedelta(days=3650)
_PEM = serialization.Encoding.PEM

# A certificate and its key, in PEM.
KeyPair = tuple[bytes, bytes]


def self_signed(host: str, life: timedelta) -> KeyPair:
    """Make a certificate for clients that pin it."""
    key = ec.generate_private_key(ec.SECP256R1())
    # Clients go by the other name. OpenSSL tries only one of the trusted that share this one.
    name = _name(secrets.token_hex(8))
    return _server_certificate(host, life, name, key, name, key)


def issued_by(token: str, host: str) -> KeyPair:
    """Make a certificate that `authority(token)` vouches for."""
    key = ec.generate_private_key(ec.SECP256R1())
    issuer = _authority_of(token)
    return _server_certificate(host, CERTIFICATE_LIFE, _name("rendezvous"), key, *issuer)


@lru_cache(maxsize=32)
def authority(token: str) -> bytes:
    """Make the certificate of the token's authority. Its bytes vary, but not its name or key."""
    name, key = _authority_of(token)
    builder = _builder(name, name, key, CERTIFICATE_LIFE)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(_PEM)


def _authority_of(token: str) -> tuple[x509.Name, ec.EllipticCurvePrivateKey]:
    # With 255 bits, the number is below the curve's order.
    number = int.from_bytes(derive(token, "authority key")) // 2 + 1
    # The name differs too, so that TLS reports a wrong token as an unknown authority.
    name = _name(derive(token, "authority name")[:8].hex())
    return name, ec.derive_private_key(number, ec.SECP256R1())


def _server_certificate(
    host: str,
    life: timedelta,
    name: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuer: x509.Name,
    issuer_key: ec.EllipticCurvePrivateKey,
) -> KeyPair:
    builder = _builder(issuer, name, key, life)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), False)
    form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    certificate = builder.sign(issuer_key, hashes.SHA256())
    return certificate.public_bytes(_PEM), key.private_bytes(_PEM, *form)


def _builder(
    issuer: x509.Name, name: x509.Name, key: ec.EllipticCurvePrivateKey, life: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(issuer, name, key.public_key(), x509.random_serial_number())
    return builder.not_valid_before(now - timedelta(days=1)).not_valid_after(now + life)


def _name(word: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"kuberefit {word}")])
