const assert = require("node:assert/strict");
const Redis = require("ioredis");

async function main() {
  const client = new Redis(Number(process.argv[2]), "127.0.0.1");
  assert.equal(await client.set("name:1", "Eve"), "OK");
  assert.equal((await client.hgetall("user:1")).name, "Eve");
  assert.deepEqual(await client.multi().hincrby("user:1", "visits", 2).get("name:1").exec(), [
    [null, 2],
    [null, "Eve"],
  ]);
  assert.deepEqual(await client.pipeline().incr("n").mget("n", "name:2").exec(), [
    [null, 1],
    [null, ["1", "Bob"]],
  ]);
  if (process.argv.includes("upstream")) {
    client.defineCommand("twice", { numberOfKeys: 1, lua: "return 2 * redis.call('get', KEYS[1])" });
    assert.equal(await client.twice("n"), 2);
    const worker = client.duplicate();
    const job = worker.blpop("jobs", 60);
    await client.rpush("jobs", "one");
    assert.deepEqual(await job, ["jobs", "one"]);
    await worker.quit();
  }
  await client.quit();
}

main();
