"""Plays a recorded run to the application that made it."""

from runfold.producers.replaying import PlaybackError
from runfold.replay.playing.playback import Playback
from runfold.replay.playing.player import Summary
from runfold.replay.playing.session import serve

__all__ = ["Playback", "PlaybackError", "Summary", "serve"]
