"""The versions of installed libraries, read without importing them."""

import functools
from importlib import metadata

from packaging.version import Version


@functools.cache
def installed(distribution: str) -> Version | None:
    """Returns None for a library without metadata, as in a frozen application."""
    try:
        return Version(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return None


def is_older(distribution: str, than: str) -> bool:
    """Returns whether an earlier release is installed. A release candidate counts as its release."""
    version = installed(distribution)
    return version is not None and Version(version.base_version) < Version(than)
