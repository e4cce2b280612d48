"""Certificates for loopback."""

import trustme
from cryptography.hazmat.primitives import serialization


def save(folder):
    """The paths of a CA's certificate, and of a key with the certificate that it signed."""
    authority = trustme.CA()
    ca = folder / "ca.pem"
    identity = folder / "identity.pem"
    authority.cert_pem.write_to_path(ca)
    issued = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    # Java reads only PKCS #8.
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    identity.write_bytes(pem + issued.cert_chain_pems[0].bytes())
    return ca, identity
