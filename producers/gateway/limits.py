"""What one request or reply may cost the server. docs/guides/gateway.md states each limit."""

from typing import Final

MAX_HEAD_BYTES: Final = 128 << 10
MAX_HEADERS: Final = 256
HEAD_S: Final = 30

UPLOAD_SILENCE_S: Final = 30
CALL_UPLOAD_S: Final = 300
FILE_UPLOAD_S: Final = 3600

MAX_BODY_BYTES: Final = 24 << 20
"""The size of a model call or embeddings, which is read whole to be recorded, and of one frame of a reply."""
MAX_JSON_VALUES: Final = 500_000
"""A parser holds the GIL from start to end, even in a thread, and its time goes by the values."""
MAX_REPLY_BYTES: Final = 128 << 20
MAX_REPLY_FRAMES: Final = 500_000

MAX_MCP_BODY_BYTES: Final = 4 << 20
MAX_MCP_JSON_VALUES: Final = 50_000
"""Each value of a tool's arguments is checked against its schema in Python."""

MAX_OPEN_BODY_BYTES: Final = 96 << 20
ROOM_S: Final = 30
"""How long a body waits for other calls to end."""

MAX_CONNECTIONS: Final = 4096
MAX_OPEN_REQUESTS: Final = 2000
MAX_OPEN_REQUESTS_PER_TOKEN: Final = 1000
REQUESTS_PER_S: Final = 500
REQUEST_BURST: Final = 10_000
BAD_TOKENS_PER_S: Final = 5
BAD_TOKEN_BURST: Final = 100
