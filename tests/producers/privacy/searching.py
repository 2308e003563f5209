"""Reads all that a ledger holds or gives out, and finds marks in it however they are packed."""

import base64
import contextlib
import re

import cramjam
import fastavro
import sqlalchemy as sa
from pyarrow import parquet

from tests.log.kafka.support import admin, consume

ZSTD = b"\x28\xb5\x2f\xfd"


def unpacked(data):
    """The bytes, and every zstd frame in them, whole or as far as it can be read."""
    yield data
    for start in re.finditer(re.escape(ZSTD), data):
        output = bytearray(1 << 18)
        with contextlib.suppress(cramjam.DecompressionError):
            cramjam.zstd.decompress_into(data[start.start() : start.start() + len(output)], output)
        yield bytes(output.rstrip(b"\0"))


def spellings(mark):
    """Base64 has three, by where the mark starts."""
    data = mark.encode()
    starts = (data[skipped:] for skipped in range(3))
    return [data, data.hex().encode(), *(base64.b64encode(each[: len(each) // 3 * 3]) for each in starts)]


def found_in(places, marks):
    """For each mark that is found, the names of the places that hold it."""
    found, wanted = {}, {name: spellings(mark) for name, mark in marks.items()}
    every = [each for some in wanted.values() for each in some]
    # Only a stretch that is long enough, and made of the marks' own bytes, can hold one.
    stretch = re.compile(b"[%s]{%d,}" % (re.escape(bytes(set(b"".join(every)))), min(map(len, every))))
    for place, blobs in places:
        data = b"\0".join({each for blob in blobs for piece in unpacked(blob) for each in stretch.findall(piece)})
        for name, some in wanted.items():
            if any(each in data for each in some):
                found.setdefault(name, set()).add(place)
    return found


def _cells(rows):
    return [cell if isinstance(cell, bytes) else repr(cell).encode() for row in rows for cell in row]


def tables(url):
    engine = sa.create_engine(url.replace("postgresql://", "postgresql+psycopg://"), poolclass=sa.NullPool)
    with engine.connect() as connection:
        for name in sa.inspect(connection).get_table_names():
            yield f"table {name}", _cells(connection.exec_driver_sql(f'SELECT * FROM "{name}"'))


def files(folder):
    """Only while no connection of this process is open, since closing a file would drop its locks."""
    # SQLite's last connection moves a database's -wal file into it and deletes that, so it is read first.
    for path in sorted(folder.iterdir(), reverse=True):
        with contextlib.suppress(FileNotFoundError):
            yield f"file {path.name}", [path.read_bytes()]
        if path.suffix == ".db":
            yield from tables(f"sqlite:///{path}")


def topics(settings):
    for topic in admin(settings, lambda client: client.list_topics()):
        if topic.startswith(settings.topic_prefix):
            role = topic[len(settings.topic_prefix) + 1 :]
            yield f"topic {role}", _cells((each.key, each.value, each.headers) for each in consume(settings, role))


def exports(folder):
    for path in sorted(folder.glob("*.avro")):
        with path.open("rb") as file:
            yield "export", _cells(record.values() for record in fastavro.reader(file))
    for path in sorted(folder.glob("*.parquet")):
        yield "parquet", _cells(row.values() for row in parquet.read_table(path).to_pylist())
