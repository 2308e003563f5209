"""The schema registry."""

from collections.abc import Iterator

from runfold.cli.checks import Finding
from runfold.log.kafka.registry import RegistryError, registry_of, subject_of
from runfold.settings import Settings


def check_registry(settings: Settings) -> Iterator[Finding]:
    if (registry := registry_of(settings)) is None:
        return
    if not settings.kafka:
        yield Finding("warning", "registry", "The embedded log uses none.", "Set RUNFOLD_KAFKA, or unset its URL.")
        return
    try:
        subjects = registry.subjects()
    except RegistryError as error:
        remedy = None if "RUNFOLD_" in str(error) else "Check RUNFOLD_REGISTRY_URL, and that the registry is up."
        yield Finding("fault", "registry", str(error), remedy)
        return
    wanted = [subject_of(settings.topic(role)) for role in ("events", "runs", "quarantine")]
    if missing := [subject for subject in wanted if subject not in subjects]:
        detail = f"{registry} answers, but has no {', '.join(missing)} yet. Each is registered on first use."
        yield Finding("warning", "registry", detail, "If this user may not, register those in runfold/schemas/avsc.")
    else:
        yield Finding("ok", "registry", f"{registry} has {', '.join(wanted)}.")
