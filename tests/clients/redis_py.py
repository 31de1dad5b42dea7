import sys

import redis

for options in ({}, {"protocol": 2}):
    client = redis.Redis(port=int(sys.argv[1]), **options)
    assert client.ping()
    assert client.set("name:1", "Eve")
    assert client.hgetall("user:1")[b"name"] == b"Eve"
    assert client.pipeline().get("name:1").get("name:9").setex("plain", 900, 1).execute() == [b"Eve", None, True]
    assert sorted(client.scan_iter()) == [b"name:1", b"plain"]
    assert client.client_setname("me")
    assert client.client_info()["name"] == "me"
    assert client.info("forebay")["db_commits"] > 0
    assert client.command()["mget"]["last_key_pos"] == -1

    def visit(pipe):
        visits = int(pipe.hget("user:1", "visits"))
        pipe.multi()
        pipe.hset("user:1", "visits", visits + 1)

    client.transaction(visit, "user:1")

    if "upstream" in sys.argv:
        with client.lock("lock", timeout=60) as lock:
            assert lock.extend(60)
        subscriber = client.pubsub()
        subscriber.subscribe("news")
        assert subscriber.get_message(timeout=60)["type"] == "subscribe"
        assert client.publish("news", "hello") == 1
        assert subscriber.get_message(timeout=60)["data"] == b"hello"
        subscriber.unsubscribe()
        assert subscriber.get_message(timeout=60)["type"] == "unsubscribe"
