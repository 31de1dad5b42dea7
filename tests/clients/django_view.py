"""A cache-aside view that knows nothing of Forebay. Each line of input is one request."""

import sys

import django
from django.conf import settings
from django.core.cache import cache
from django.db import connection
from django.http import HttpResponse
from django.test import RequestFactory

location = f"redis://127.0.0.1:{sys.argv[1]}"
settings.configure(
    CACHES={"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": location}},
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[2]}},
)
django.setup()


def member(request, username):
    name = cache.get(f"member:{username}")
    source = "cache"
    if name is None:
        with connection.cursor() as cursor:
            cursor.execute("SELECT name FROM members WHERE username = %s", [username])
            name, source = cursor.fetchall()[0][0], "database"
        if "slow" in request.GET:
            print("paused", flush=True)
            sys.stdin.readline()
        cache.set(f"member:{username}", name, timeout=None)
    return HttpResponse(f"{name} from the {source}")


while path := sys.stdin.readline().strip():
    print(member(RequestFactory().get(f"/{path}"), path.split("?")[0]).content.decode(), flush=True)
