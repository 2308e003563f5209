"""The caps on tenants' days. An operator's are controls, so each process has them in memory."""

from typing import Final, NamedTuple

from runfold.log.control import Controls
from runfold.schemas.errors import UsageError
from runfold.schemas.terms import checked_cap

NO_CAP: Final = "none"

_OF_TENANT: Final = "tenant_cap"
_OF_OTHERS: Final = "general_cap"
DEFAULT: Final = (_OF_OTHERS, "default")


def key_of(tenant: str | None) -> tuple[str, str]:
    """Returns the kind and name of the control for a tenant, or for the runs that have none."""
    return (_OF_OTHERS, "no_tenant") if tenant is None else (_OF_TENANT, tenant)


class DailyCap(NamedTuple):
    usd: float | None
    source: str
    """`own`, `default` or `setting`."""
    actor: str | None = None


class TenantCaps:
    def __init__(self, controls: Controls, setting: float | None) -> None:
        self._controls, self._setting = controls, DailyCap(setting, "setting")

    def of(self, tenant: str | None) -> DailyCap:
        return self._set(key_of(tenant), "own") or self.default()

    def default(self) -> DailyCap:
        return self._set(DEFAULT, "default") or self._setting

    def tenants(self) -> list[str]:
        """Returns the tenants that have a value of their own."""
        return [each.name for each in self._controls.list(_OF_TENANT)]

    def any(self) -> bool:
        return self.default().usd is not None or self.of(None).usd is not None or bool(self.tenants())

    def _set(self, key: tuple[str, str], source: str) -> DailyCap | None:
        if (control := self._controls.get(*key)) is None:
            return None
        try:
            usd = None if control.value == NO_CAP else checked_cap("A cap", control.value)
        except UsageError:  # A later version wrote it, and meant some limit.
            usd = 0.0
        return DailyCap(usd, source, control.actor)
