"""The ways in which Kafka fails us. Importing these does not load aiokafka."""

from runfold.log.records import LogError


class BrokerError(LogError):
    """Kafka cannot be used now."""


class RefusedError(BrokerError):
    """The broker works, and will not take these records."""


class AccessError(BrokerError):
    """Credentials, certificates or ACLs are wrong, so waiting is unlikely to help. The message has the remedy."""
