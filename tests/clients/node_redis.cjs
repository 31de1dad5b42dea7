const assert = require("node:assert/strict");
const { createClient } = require("redis");

async function main() {
  const client = await createClient({ url: `redis://127.0.0.1:${process.argv[2]}` }).connect();
  assert.equal(await client.set("name:1", "Eve"), "OK");
  assert.equal((await client.hGetAll("user:1")).name, "Eve");
  assert.deepEqual(await client.multi().hIncrBy("user:1", "visits", 2).get("name:1").exec(), [2, "Eve"]);
  assert.deepEqual(await Promise.all([client.incr("n"), client.get("name:9"), client.incr("n")]), [1, null, 2]);
  if (process.argv.includes("upstream")) {
    const subscriber = await client.duplicate().connect();
    const heard = [];
    await subscriber.subscribe("news", (message) => heard.push(message));
    assert.equal(await client.publish("news", "hello"), 1);
    await subscriber.unsubscribe("news");
    assert.deepEqual(heard, ["hello"]);
    await subscriber.close();
  }
  await client.close();
}

main();
