"""The smallest media that carry something to ask about. They are drawn afresh, so no reply can be known beforehand."""

import io
import math
import secrets
import struct
import wave
import zlib
from typing import Final

COLOURS: Final = {
    "red": (230, 0, 0),
    "green": (0, 170, 0),
    "blue": (0, 0, 230),
    "yellow": (255, 235, 0),
    "black": (0, 0, 0),
    "white": (255, 255, 255),
}
STRIPE_PIXELS: Final = 80


def codeword() -> str:
    """Returns a random word of letters only, so that a redaction hook will hardly take it for an account number."""
    return "".join(secrets.choice("bdfgkmnprstvz") + secrets.choice("aeiou") for _ in range(4))


def stripes(colours: list[str]) -> bytes:
    """Returns a square PNG of upright stripes."""
    side = STRIPE_PIXELS * len(colours)
    row = b"\0" + b"".join(bytes(COLOURS[colour]) * STRIPE_PIXELS for colour in colours)
    chunks = (b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(row * side), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tone(seconds: int, rate: int = 16_000) -> bytes:
    """Returns a WAV file."""
    second = b"".join(struct.pack("<h", round(9000 * math.sin(math.tau * 440 * at / rate))) for at in range(rate))
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(second * seconds)
    return buffer.getvalue()


def page(word: str) -> bytes:
    """Returns a PDF of one line, which gives the codeword."""
    drawing = f"BT /F 16 Tf 20 50 Td (The codeword is {word}.) Tj ET"
    objects = (
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 400 100] /Contents 4 0 R /Resources << /Font << /F 5 0 R >> >> >>",
        f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    )
    body, index = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    return f"{body}{index}trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n".encode()
