"""TLS, SASL and ACLs, against a broker that demands them."""

import asyncio
import base64
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, parse_qsl, unquote, urlsplit

import httpx
import pytest
from confluent_kafka import admin

from ops.kafka.cluster import HOST, Cluster, free_ports
from tailrace_shared.bus.kafka.client.connection import Connection, security_options
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.settings import KafkaSettings
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import LifetimeSettings
from tests.support import certificates, kafka, pipelines
from tests.support.deployment import Deployment, connect, launcher
from tests.support.jobs import Pipeline
from tests.support.processes import Service
from tests.support.streams import Reader, client, until

ACL_PAGE = Path(__file__).parents[2] / "docs" / "kafka-access.md"
TOKEN_SECONDS = 5
SECRET = "a: b+c"
USER = "mill"
PASSWORD = "wheel-secret"
SECURITY = "org.apache.kafka.common.security"
LOGINS = {
    "plain": f'{SECURITY}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";',
    "scram-sha-256": f"{SECURITY}.scram.ScramLoginModule required;",
    "scram-sha-512": f"{SECURITY}.scram.ScramLoginModule required;",
    # By default the broker takes unsigned tokens, and checks their subject and expiry.
    "oauthbearer": f"{SECURITY}.oauthbearer.OAuthBearerLoginModule required "
    'unsecuredLoginStringClaim_sub="broker";',
}


class TokenServer(BaseHTTPRequestHandler):
    """The token endpoint of an OAuth server. A token's subject is its client's id."""

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        login = base64.b64decode(self.headers["authorization"].split()[1]).decode()
        name, secret = map(unquote, login.split(":"))
        if self.server.is_down or (form["grant_type"], secret) != ("client_credentials", SECRET):
            self.answer(503 if self.server.is_down else 401, error="invalid_client")
            return
        now = time.time()
        # Without the scope, the token is one that the broker refuses.
        claims = {
            "sub": name,
            "exp": now + (TOKEN_SECONDS if form.get("scope") == "kafka" else -60),
        }
        parts = [
            base64.urlsafe_b64encode(json.dumps(e).encode()) for e in ({"alg": "none"}, claims)
        ]
        token = b".".join([*parts, b""]).decode().replace("=", "")
        self.server.clients.append(name)
        self.answer(200, access_token=token, expires_in=TOKEN_SECONDS)

    def answer(self, status, **body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    with ThreadingHTTPServer((HOST, 0), TokenServer) as server:
        server.url = f"http://{HOST}:{server.server_port}/token"
        server.clients = []
        server.is_down = False
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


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
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "connections.max.reauth.ms": 3_600_000,  # With it, a connection ends with its token.
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": f"User:ANONYMOUS;User:{USER}",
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
        addresses["PLAINTEXT"] = cluster.address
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


def oauth_login(issuer, **changes):
    return {
        "kafka_sasl_mechanism": "OAUTHBEARER",
        "kafka_oauth_token_url": issuer.url,
        "kafka_oauth_parameter": ("scope=kafka",),
        "kafka_oauth_extension": ("logicalCluster=mill",),
        "kafka_username": "gateway",
        "kafka_password": SECRET,
    } | changes


def test_a_failed_oauth_login_says_who_refused(secured, issuer):
    address = secured.addresses["SASL_PLAINTEXT"]
    assert problem(address, **oauth_login(issuer)) is None
    wrong_secret = problem(address, **oauth_login(issuer, kafka_password="wrong"))
    assert 'the OAuth server answered 401: {"error": "invalid_client"}' in wrong_secret
    wrong_scope = problem(address, **oauth_login(issuer, kafka_oauth_parameter=()))
    assert "the broker refused the token" in wrong_scope


async def test_a_connection_logs_in_again_and_outlives_its_token(secured, issuer):
    settings = KafkaSettings(secured.addresses["SASL_PLAINTEXT"], **oauth_login(issuer))
    async with Connection(settings).admin() as kafka_admin:  # It does not retry on a cut.
        await kafka_admin.list_topics()
        await asyncio.sleep(TOKEN_SECONDS + 0.5)
        await asyncio.gather(*(kafka_admin.list_topics() for _ in range(3)))
    assert len(issuer.clients) >= 2


async def test_a_token_is_shared_and_outlasts_its_server(issuer, monkeypatch):
    options = security_options(KafkaSettings("a:1", **oauth_login(issuer)))
    provider = options["sasl_oauth_token_provider"]
    began = time.time()
    [token] = set(await asyncio.gather(*(provider.token() for _ in range(5))))
    assert len(issuer.clients) == 1
    issuer.is_down = True
    monkeypatch.setattr(time, "time", lambda: began + 0.95 * TOKEN_SECONDS)
    assert await provider.token() == token
    monkeypatch.setattr(time, "time", lambda: began + 2 * TOKEN_SECONDS)
    with pytest.raises(OSError, match="answered 503"):
        await provider.token()


async def test_msk_gets_a_request_that_is_signed_for_its_region(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDMILL")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    login = {"kafka_sasl_mechanism": "AWS_MSK_IAM", "kafka_aws_region": "eu-west-1"}
    options = security_options(KafkaSettings("a:1", **login))
    assert (options["security_protocol"], options["sasl_mechanism"]) == ("SASL_SSL", "OAUTHBEARER")
    token = await options["sasl_oauth_token_provider"].token()
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert re.match(r"AKIDMILL/\d+/eu-west-1/", query["X-Amz-Credential"][0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kafka_sasl_mechanism": "OAUTHBEARER"}, "--kafka-oauth-token-url"),
        ({"kafka_sasl_mechanism": "AWS_MSK_IAM"}, "--kafka-aws-region"),
        ({"kafka_oauth_parameter": ("scope=a",)}, "needs --kafka-sasl-mechanism OAUTHBEARER"),
    ],
)
def test_half_a_login_is_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        KafkaSettings("a:1", **flags)


def grant_documented_acls(address, prefix, **topics):
    row = r"^\| (both|engine|gateway) \| (.+?) \| (.+?) \| (.+?) \|$"
    bindings = []
    for service, kind, resources, operations in re.findall(row, ACL_PAGE.read_text(), re.MULTILINE):
        users = ["engine", "gateway"] if service == "both" else [service]
        names = re.findall("`(.+?)`", resources)
        for user, name, operation in product(users, names, operations.split(", ")):
            binding = admin.AclBinding(
                kind.replace(" ", "_"),
                topics.get(name) or name.replace("tailrace", prefix),
                "literal" if name in topics else "prefixed",
                f"User:{user}",
                "*",
                operation.replace("Configs", "_configs"),
                "allow",
            )
            bindings.append(binding)
    client = admin.AdminClient({"bootstrap.servers": address})
    for created in client.create_acls(bindings).values():
        created.result()


async def test_services_work_across_their_tokens_expiry_with_the_documented_acls(
    secured, issuer, tiny, tmp_path
):
    open_port = secured.addresses["PLAINTEXT"]
    flags = [
        "--kafka-sasl-mechanism=OAUTHBEARER",
        f"--kafka-oauth-token-url={issuer.url}",
        "--kafka-oauth-parameter=scope=kafka",
        f"--kafka-password={SECRET}",
    ]
    with Deployment(secured.addresses["SASL_PLAINTEXT"], tiny, *flags, core="fake") as fleet:
        source = f"{fleet.prefix}-rows-in"
        target = f"{fleet.prefix}-rows-out"
        grant_documented_acls(open_port, fleet.prefix, INPUT=source, OUTPUT=target)
        await kafka.create_topic(open_port, source)
        path = pipelines.save(tmp_path, "rows", fleet.prefix, input={"start": "2020-01-01"})
        gateway = fleet.gateway("--kafka-username=gateway", "--exactly-once", f"--pipeline={path}")
        engine = fleet.engine("--kafka-username=engine")
        url = (await asyncio.to_thread(connect, gateway, 1)).url
        jobs = Pipeline(SimpleNamespace(broker=open_port, prefix=fleet.prefix))
        first_token = issuer.clients.count("gateway")
        rounds = 0
        while issuer.clients.count("gateway") < first_token + 2:
            reader = Reader({"prompt": "a", "min_tokens": 16, "resumable": True})
            async with client() as http:
                await reader.start(http, url, limit=1)
                assert reader.error is None
                await reader.resume(http, url)
            assert reader.error is None
            await jobs.spread([f"job-{rounds}"])
            await kafka.send(open_port, source, pipelines.row(rounds), b"{")
            rounds += 1
        await jobs.answers([f"job-{index}" for index in range(rounds)])

        before_denial = gateway.output + engine.output
        # An output topic that may not be written is waited for.
        denial = admin.AclBinding("topic", target, "literal", "User:gateway", "*", "write", "deny")
        acls = admin.AdminClient({"bootstrap.servers": open_port})
        await kafka.read(open_port, target, rounds)
        acls.create_acls([denial])[denial].result()
        await asyncio.sleep(0.5)  # The broker applies an ACL just after it has stored it.
        await kafka.send(open_port, source, pipelines.row(rounds), b"{")
        rounds += 1
        await until(lambda: "refused it" in httpx.get(f"{url}/health").text)
        by_permission = admin.AclBindingFilter("any", None, "any", None, None, "any", "deny")
        acls.delete_acls([by_permission])[by_permission].result()
        for topic in target, f"{fleet.prefix}.dead-letters":
            await kafka.read(open_port, topic, rounds)
            assert len(await kafka.read_all(open_port, topic)) == rounds
        output = gateway.output + engine.output
        assert "Authorization" not in before_denial
        assert "Traceback" not in output
        assert SECRET not in output

    stranger = Connection(KafkaSettings(fleet.broker, **oauth_login(issuer, kafka_username="x")))
    assert await Topics(stranger, LifetimeSettings()).describe([source]) == {}
