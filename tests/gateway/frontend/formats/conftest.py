from functools import cache

import pytest

from tests.support.replies import Speaker
from tests.support.templates import TEMPLATES


@pytest.fixture(scope="session")
def speaker_of(tmp_path_factory):
    @cache
    def speaker_of(name):
        family = TEMPLATES[name]
        return Speaker(tmp_path_factory.mktemp("speaker"), family.template, family.tokens)

    return speaker_of


@pytest.fixture(scope="session", params=TEMPLATES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def speaker(speaker_of, family):
    return speaker_of(family)
