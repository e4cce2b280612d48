"""TLS and SASL, against a broker that demands them."""

import asyncio
from types import SimpleNamespace

import pytest

from ops.kafka.cluster import Cluster, free_ports
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.settings import KafkaSettings
from tests.support import certificates
from tests.support.deployment import connect, launcher
from tests.support.processes import Service
from tests.support.streams import Reader, client

USER = "mill"
PASSWORD = "wheel-secret"
SECURITY = "org.apache.kafka.common.security"
LOGINS = {
    "plain": f'{SECURITY}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";',
    "scram-sha-256": f"{SECURITY}.scram.ScramLoginModule required;",
    "scram-sha-512": f"{SECURITY}.scram.ScramLoginModule required;",
}


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    ca, identity = certificates.save(folder)
    plain, *ports = free_ports(4)
    listeners = dict(zip(["SSL", "SASL_SSL", "SASL_PLAINTEXT"], ports, strict=True))
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": identity,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": ca,
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
    }
    for name in "sasl_ssl", "sasl_plaintext":
        for mechanism, login in LOGINS.items():
            properties[f"listener.name.{name}.{mechanism}.sasl.jaas.config"] = login
    cluster = Cluster(folder, [plain], properties, listeners)
    cluster.nodes[0].format_options = [
        f"--add-scram=SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)
    ]
    with cluster:
        addresses = {name: f"127.0.0.1:{port}" for name, port in listeners.items()}
        yield SimpleNamespace(addresses=addresses, ca=str(ca), identity=str(identity))


def problem(address, **settings):
    return asyncio.run(Connection(KafkaSettings(address, **settings)).diagnose())


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_only_the_right_password_gets_in(secured, mechanism):
    address = secured.addresses["SASL_PLAINTEXT"]
    login = {"kafka_sasl_mechanism": mechanism, "kafka_username": USER}
    assert problem(address, **login, kafka_password=PASSWORD) is None
    assert "check the TLS and SASL flags" in problem(address, **login, kafka_password="wrong")


def test_certificates_are_checked_both_ways(secured):
    address = secured.addresses["SSL"]
    ca = secured.ca
    identity = secured.identity
    assert problem(address, kafka_ca_file=ca, kafka_cert_file=identity) is None
    assert problem(address, kafka_ca_file=ca)
    assert "CERTIFICATE_VERIFY_FAILED" in problem(address, kafka_cert_file=identity)
    assert problem(address)


async def test_every_client_of_a_server_logs_in_over_tls(secured, tiny):
    flags = [
        f"--kafka={secured.addresses['SASL_SSL']}",
        f"--kafka-ca-file={secured.ca}",
        f"--kafka-username={USER}",
        f"--kafka-password={PASSWORD}",
        "--kafka-sasl-mechanism=SCRAM-SHA-512",
        "--max-reply-topics=1",
    ]
    with Service("serve", tiny, "--port=0", *flags, launcher=launcher("fake", 0)) as server:
        reader = Reader({"prompt": "a", "min_tokens": 16, "resumable": True})
        async with client() as http:
            await reader.start(http, connect(server, 1).url, limit=1)
            await reader.resume(http, server.url)
        _, _, completion_tokens = reader.outcome
        assert completion_tokens == 16
        assert PASSWORD not in server.output
