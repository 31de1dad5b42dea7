import sqlite3
import sys
import time

import redis
from redis.cache import CacheConfig

client = redis.Redis(port=int(sys.argv[1]), protocol=3, cache_config=CacheConfig())
observer = redis.Redis(port=int(sys.argv[1]))


def reads():
    info = observer.info("forebay")
    return info["local_hits"] + info["db_loads"]


def eventually(holds):
    limit = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < limit
        time.sleep(0.01)


def is_kept_by_the_client():
    before = reads()
    return client.get("name:1") == b"Ada" and reads() == before


eventually(is_kept_by_the_client)
with sqlite3.connect(sys.argv[2]) as database:
    database.execute("UPDATE users SET name = 'Eve' WHERE id = 1")
eventually(lambda: client.get("name:1") == b"Eve")

assert client.get("plain") is None
observer.set("plain", 1)
eventually(lambda: client.get("plain") == b"1")
