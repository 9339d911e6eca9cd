"""Actors and their Ed25519 keys."""

import base64
import getpass
import os
import socket
import urllib.parse
import uuid
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from oddmill.errors import StateError
from oddmill.io.files import hash_bytes


@dataclass(frozen=True)
class Actor:
    name: str
    private_key: Ed25519PrivateKey

    @classmethod
    def from_environment(cls) -> Actor:
        """Return the actor of this process. Its key is stored outside projects, on first use.

        Raises:
            StateError: The key file is not an unencrypted Ed25519 private key.
        """
        name = os.environ.get("ODDMILL_ACTOR") or f"{getpass.getuser()}@{socket.gethostname()}"
        directory = Path(
            os.environ.get("ODDMILL_KEYS") or platformdirs.user_config_path("oddmill") / "keys"
        )
        path = directory / f"{urllib.parse.quote(name, safe='@')}.pem"
        if not path.exists():
            _create_key(path)
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        except ValueError, TypeError:
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise StateError(
                f"{path} is not an unencrypted Ed25519 private key in PEM format",
                code="invalid_key",
            )
        return cls(name, key)

    @property
    def public_key(self) -> str:
        return base64.b64encode(self.private_key.public_key().public_bytes_raw()).decode()

    def sign(self, message: bytes) -> str:
        return base64.b64encode(self.private_key.sign(message)).decode()


def _create_key(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (path.parent / ".gitignore").write_text("*\n")
    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        temporary_path.touch(mode=0o600)
        temporary_path.write_bytes(pem)
        # A link fails if the path exists, so concurrent first uses agree on one key.
        path.hardlink_to(temporary_path)
    except FileExistsError:
        pass
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_key_fingerprint(public_key: str) -> str:
    return hash_bytes(public_key.encode())[:16]


def is_signature_valid(message: bytes, signature: str, public_key: str) -> bool:
    """Return whether `signature` signs `message`. It and `public_key` are in Base64."""
    try:
        raw = base64.b64decode(signature, validate=True)
        Ed25519PublicKey.from_public_bytes(base64.b64decode(public_key)).verify(raw, message)
    except InvalidSignature, ValueError, TypeError:
        return False
    # Decoding ignores Base64's padding bits, so a change to those is detected separately.
    return base64.b64encode(raw).decode() == signature
