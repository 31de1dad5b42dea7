import sys

import redis

for options in ({}, {"protocol": 2}):
    client = redis.Redis(port=int(sys.argv[1]), **options)
    assert client.ping()
    assert client.set("name:1", "Eve")
    assert client.hincrby("user:1", "visits") > 0
    assert client.hgetall("user:1")[b"name"] == b"Eve"
    assert client.pipeline(transaction=False).get("name:1").get("name:2").execute() == [b"Eve", None]
    assert client.client_setname("me")
    assert client.client_info()["name"] == "me"
    assert client.info("forebay")["db_commits"] > 0
    assert client.command()["mget"]["last_key_pos"] == -1
