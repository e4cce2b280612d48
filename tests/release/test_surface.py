"""Nothing that a release offered has gone or changed."""

import pytest

from tests.release import builds, samples, surface
from tests.release.compare import breaks


@pytest.mark.parametrize("release", builds.RELEASES)
def test_the_checkout_offers_all_that_the_release_did(broker, release):
    folder = builds.RECORDED / release
    now = surface.describe(builds.CHECKOUT, broker, folder)
    found = breaks(samples.load(folder, "surface.json"), now)
    assert not found, "\n".join(found)


def test_some_release_is_recorded():
    assert builds.RELEASES
