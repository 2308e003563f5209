"""What turns provider traffic into events: adapters and the tap."""
