"""Tokens for SASL OAUTHBEARER: from an OAuth server for client credentials, or signed for MSK."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from http import HTTPStatus
from importlib.util import find_spec
from typing import NamedTuple
from urllib.parse import quote

import structlog
from aiokafka.abc import AbstractTokenProvider

from tailrace_shared.bus.kafka.settings import KafkaSettings
from tailrace_shared.errors import StartupError, first_line

log = structlog.get_logger()

REFRESH_AT = 0.75  # of a token's lifetime
ASSUMED_LIFETIME_SECONDS = 300  # if the server does not say
FETCH_SECONDS = 10
RETRY_SECONDS = 1


class TokenError(OSError):
    """No token can be had for now. As an OSError, aiokafka takes it for a failed connection."""


class Token(NamedTuple):
    text: str
    lifetime: float  # in seconds


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """One token serves all of a service's connections, until most of its lifetime has passed."""

    def __init__(
        self, fetch: Callable[[], Awaitable[Token]], extensions: Mapping[str, str]
    ) -> None:
        self._fetch = fetch
        self._extensions = extensions
        self._text = ""
        self._refresh_at = -math.inf
        self._expires_at = -math.inf
        self._problem = ""
        self._refreshing: asyncio.Task[None] | None = None

    def extensions(self) -> Mapping[str, str]:
        return self._extensions

    async def token(self) -> str:
        # This is the wall clock, since a token also ages while the machine is suspended.
        if time.time() >= self._refresh_at and not self._refreshing:
            self._refreshing = asyncio.create_task(self._refresh())
        if self._refreshing:
            await asyncio.shield(self._refreshing)  # A caller that gives up leaves it to the next.
        if time.time() >= self._expires_at:
            raise TokenError(f"cannot get a token for Kafka: {self._problem}")
        return self._text

    async def _refresh(self) -> None:
        """After a failure, the old token serves for the rest of its lifetime."""
        began = time.time()
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                token = await self._fetch()
        except Exception as error:  # Neither aiohttp's errors nor botocore's share one base.
            if first_line(error) != self._problem:
                log.warning("cannot get a token for Kafka", cause=first_line(error))
            self._problem = first_line(error)
            self._refresh_at = time.time() + RETRY_SECONDS
        else:
            self._text = token.text
            self._refresh_at = began + REFRESH_AT * token.lifetime
            self._expires_at = began + token.lifetime
            self._problem = "it expired before it arrived"
        finally:
            self._refreshing = None


def token_provider(settings: KafkaSettings) -> TokenProvider | None:
    """None if the SASL mechanism takes no tokens."""
    if settings.kafka_sasl_mechanism == "OAUTHBEARER":
        extensions = settings.pairs("kafka_oauth_extension")
        return TokenProvider(partial(ask_oauth_server, settings), extensions)
    if settings.kafka_sasl_mechanism == "AWS_MSK_IAM":
        if not find_spec("aws_msk_iam_sasl_signer"):
            raise StartupError("AWS_MSK_IAM needs an extra: install tailrace[msk]")
        return TokenProvider(partial(asyncio.to_thread, sign_for_msk, settings), {})
    return None


async def ask_oauth_server(settings: KafkaSettings) -> Token:
    """The client credentials grant of RFC 6749, which has the id and the secret URL-encoded."""
    import aiohttp  # slow to import, and most services do not need it

    login = aiohttp.encode_basic_auth(
        quote(str(settings.kafka_username), safe=""), quote(str(settings.kafka_password), safe="")
    )
    form = {"grant_type": "client_credentials", **settings.pairs("kafka_oauth_parameter")}
    url = str(settings.kafka_oauth_token_url)
    async with (
        aiohttp.ClientSession(trust_env=True) as session,
        session.post(url, data=form, headers={"Authorization": login}) as response,
    ):
        if response.status != HTTPStatus.OK:
            reason = " ".join((await response.text(errors="replace"))[:200].split())
            raise TokenError(f"the OAuth server answered {response.status}: {reason}")
        answer = await response.json(content_type=None)
    if "access_token" not in answer:
        raise TokenError("the OAuth server's answer has no access_token")
    return Token(answer["access_token"], float(answer.get("expires_in", ASSUMED_LIFETIME_SECONDS)))


def sign_for_msk(settings: KafkaSettings) -> Token:
    from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

    text, expires_ms = MSKAuthTokenProvider.generate_auth_token(settings.kafka_aws_region)
    # The credentials that signed it may expire sooner than it says, and signing costs little.
    return Token(text, min(expires_ms / 1000 - time.time(), ASSUMED_LIFETIME_SECONDS))
