import datetime
import ipaddress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.catalogs import refused, revision
from trainshape.client import AsyncClient, FailedPrecondition, Tls, Unavailable


def self_signed(folder, name):
    """A certificate for 127.0.0.1 that is its own CA, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / f"{name}.crt", folder / f"{name}.key"


def test_tls_serves_only_clients_that_trust_it(start_server, tmp_path, cli):
    (cert, key), (other, _) = self_signed(tmp_path, "server"), self_signed(tmp_path, "other")
    server = start_server(tls_cert=cert, tls_key=key)
    assert revision(server.client(tls=Tls(cert))) == 0
    assert cli("coverage", "--target", server.target, "--tls-ca", cert).status == 0
    for tls in (None, Tls(), Tls(other)):
        with pytest.raises(Unavailable):
            revision(server.client(tls=tls, retries=0))


def test_mutual_tls_serves_only_clients_of_its_ca(start_server, tmp_path, loop, cli):
    (cert, key), friend, stranger = (self_signed(tmp_path, name) for name in "sfx")
    server = start_server(tls_cert=cert, tls_key=key, tls_client_ca=friend[0])

    async def ask():
        async with AsyncClient(server.target, tls=Tls(cert, *friend)) as client:
            return (await client.get_coverage()).revision

    assert loop.run(ask()) == 0
    files = ["--tls-ca", cert, "--client-cert", friend[0], "--client-key", friend[1]]
    assert cli("coverage", "--target", server.target, *files).status == 0
    for tls in (Tls(cert), Tls(cert, *stranger)):
        with pytest.raises(Unavailable):
            revision(server.client(tls=tls, retries=0))


def test_a_key_that_does_not_match_is_named_at_the_start(start_server, tmp_path):
    (cert, _), (_, key) = self_signed(tmp_path, "server"), self_signed(tmp_path, "other")
    with refused("INVALID_TLS_FILES", "matches", FailedPrecondition):
        start_server(tls_cert=cert, tls_key=key)
