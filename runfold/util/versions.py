"""The versions of installed libraries, read without importing them."""

import functools
from importlib import metadata

from packaging.version import Version

from runfold.schemas.errors import UsageError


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


def require(distribution: str, version: str, feature: str) -> None:
    """Raises UsageError if the installed library is too old for the feature."""
    if is_older(distribution, version):
        raise UsageError(
            f"{feature} needs {distribution} {version} or later, and {installed(distribution)} is installed."
        )
