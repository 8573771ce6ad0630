"""JWTs, against an issuer of our own on loopback."""

import http.server
import json
import threading
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.support.catalogs import apply, refused, selected, shape, version_name
from tests.support.ports import free_port
from tests.support.servers import eventually
from trainshape.client import PermissionDenied, Unauthenticated, Unavailable
from trainshape.server.access import jwts

RSA_KEY = rsa.generate_private_key(65537, 2048)
EC_KEY = ec.generate_private_key(ec.SECP256R1())
RSA_JWK = {**jwt.algorithms.RSAAlgorithm.to_jwk(RSA_KEY.public_key(), as_dict=True), "kid": "rsa"}
EC_JWK = {**jwt.algorithms.ECAlgorithm.to_jwk(EC_KEY.public_key(), as_dict=True), "kid": "ec"}
SECRET = "published-so-no-secret-at-all-0123456789"
HMAC_JWK = {**jwt.algorithms.HMACAlgorithm.to_jwk(SECRET, as_dict=True), "kid": "hmac"}
CHECKS = {"jwt_issuer": "https://issuer.example", "jwt_audience": "trainshape"}


def token(key=RSA_KEY, algorithm="RS256", kid="rsa", **claims):
    claims = {
        "iss": CHECKS["jwt_issuer"],
        "aud": CHECKS["jwt_audience"],
        "exp": int(time.time()) + 600,
        "sub": "pipeline",
        "role": "editor",
        **claims,
    }
    stated = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(stated, key, algorithm, headers={"kid": kid})


@pytest.fixture
def issuer():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.fetches += 1
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"keys": server.keys}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.fetches = [RSA_JWK, HMAC_JWK], 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(start_server, issuer):
    return start_server(jwks_url=f"http://127.0.0.1:{issuer.server_port}/keys", **CHECKS)


def test_the_claims_give_the_actor_the_role_and_the_account(server):
    editor = server.client(token=token())
    apply(editor, shape("a", public=False))
    assert next(editor.list_events()).actor == "pipeline"
    reader = server.client(token=token(role="reader", account="acme"))
    assert selected(reader) == version_name("a")
    with refused("ROLE_TOO_LOW", kind=PermissionDenied):
        apply(reader, shape("b"))


def test_bad_jwts_are_refused_and_cannot_flood_the_issuer(server, issuer):
    for bad in [
        token(exp=int(time.time()) - 1),
        token(exp=None),
        token(nbf=int(time.time()) + 600),
        token(aud="another"),
        token(aud=None),
        token(iss="https://issuer.example.evil"),
        token(iss="https://issuer"),
        token(key=None, algorithm="none"),
        token(key=SECRET, algorithm="HS256", kid="hmac"),
        token(kid="hmac"),
        token(key=rsa.generate_private_key(65537, 2048)),
        token(key=EC_KEY, algorithm="ES256"),
        *(token(kid=f"unknown{number}") for number in range(3)),
        token(sub=None),
        token(sub="a\0"),
        token(role=None),
        token(role=["editor"]),
        token(account="acme"),
        token(role="reader", account=""),
        "not.a.jwt",
    ]:
        with refused("INVALID_TOKEN", kind=Unauthenticated):
            server.client(token=bad).get_coverage()
    assert issuer.fetches <= 2


@pytest.mark.slow
def test_a_remembered_jwt_still_expires(server):
    expiry = int(time.time()) + 3
    client = server.client(token=token(exp=expiry))
    client.get_coverage()
    eventually(lambda: time.time() > expiry)
    with refused("INVALID_TOKEN", "expired", Unauthenticated):
        client.get_coverage()


def test_a_rotated_key_is_fetched_and_the_old_one_dropped(server, issuer, monkeypatch):
    monkeypatch.setattr(jwts, "_RETRY_SECONDS", 0)
    server.client(token=token()).get_coverage()
    issuer.keys = [EC_JWK]
    assert server.client(token=token(EC_KEY, "ES256", "ec")).get_coverage().revision == 0
    with refused("INVALID_TOKEN", kind=Unauthenticated):
        server.client(token=token(sub="another")).get_coverage()


def test_with_an_unreachable_issuer_nobody_gets_in(start_server):
    server = start_server(jwks_url=f"http://127.0.0.1:{free_port()}/keys", **CHECKS)
    with refused("JWKS_UNAVAILABLE", kind=Unavailable):
        server.client(token=token(), retries=0).get_coverage()
    assert server.logs("jwks_unavailable")
