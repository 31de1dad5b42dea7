import sys

import redis
from django.conf import settings
from django.core.cache import cache

url = f"redis://127.0.0.1:{sys.argv[1]}"
settings.configure(CACHES={"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": url}})

cache.set("page", {"title": "é"})
assert cache.get("page") == {"title": "é"}
assert not cache.add("page", "other")
cache.set_many({"a": 1, "b": 2})
assert cache.incr("a") == 2
assert cache.get_many(["a", "b", "c"]) == {"a": 2, "b": 2}
assert cache.touch("b", None)
assert cache.get_or_set("c", 3) == 3
cache.delete_many(["a", "b"])
assert not cache.has_key("a")

rows = redis.Redis.from_url(url)
rows.hset("user:1", mapping={"name": "Eve", "visits": 2})
assert rows.exists("user:1", "user:2", "name:1") == 3
cache.clear()
assert cache.get("page") is None
assert rows.exists("user:1", "user:2", "name:1") == 3
