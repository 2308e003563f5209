"""The ways in which Kafka fails us. Importing these does not load aiokafka."""

from runfold.log.records import LogError


class BrokerError(LogError):
    """Kafka cannot be used now."""


class RefusedError(BrokerError):
    """The broker works, and will not take these records."""


class CompressionError(BrokerError):
    """The broker refused a batch for its compression. A new producer will use another."""


class AccessError(BrokerError):
    """Credentials, certificates or ACLs are wrong, so waiting is unlikely to help. The message has the remedy."""
