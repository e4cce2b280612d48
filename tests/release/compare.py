"""What may change between a release and the checkout. Both functions list what is wrong."""

import math

REQUIRED = "(required)"


def breaks(released, now, path=()):
    """Compare two surfaces.

    A dict may gain keys, and a list, which is a set, may gain members. Anything else must stay as
    it is. Only a list under the key REQUIRED goes the other way: it may lose members.
    """
    place = " > ".join(path)
    if isinstance(released, dict) and isinstance(now, dict):
        found = []
        for key, value in released.items():
            if key not in now:
                found.append(f"{' > '.join([*path, key])} is gone")
            elif key == REQUIRED:
                found += [f"{place} now requires {name}" for name in now[key] if name not in value]
            else:
                found += breaks(value, now[key], (*path, key))
        return found
    if isinstance(released, list) and isinstance(now, list):
        return [f"{place} has lost {member}" for member in released if member not in now]
    return [] if is_same(released, now) else [f"{place} was {released!r}, and is {now!r}"]


def differences(released, now, varying=(), path=()):
    """Compare two JSON documents.

    An object may gain keys. The value of a key in `varying` need only keep its type, and a float
    may differ as it does between CPUs.
    """
    if isinstance(released, dict) and isinstance(now, dict):
        found = []
        for key, value in released.items():
            if key not in now:
                found.append(f"{' > '.join([*path, key])} is gone")
            elif key not in varying or type(value) is not type(now[key]):
                found += differences(value, now[key], varying, (*path, key))
        return found
    if isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        found = []
        for index, value in enumerate(released):
            found += differences(value, now[index], varying, (*path, str(index)))
        return found
    if isinstance(released, float) and isinstance(now, float):
        is_close = math.isclose(released, now, abs_tol=2e-3)
    else:
        is_close = is_same(released, now)
    return [] if is_close else [f"{' > '.join(path)} was {released!r}, and is {now!r}"]


def is_same(released, now):
    """To Python, False equals 0."""
    return type(released) is type(now) and released == now
