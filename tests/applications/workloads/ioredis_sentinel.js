// Set a key for each line of standard input. The arguments are the sentinels' loopback ports.
const readline = require("node:readline");
const Redis = require("ioredis");

const client = new Redis({
  name: "keyrail",
  sentinels: process.argv.slice(2).map((port) => ({ host: "127.0.0.1", port: Number(port) })),
  failoverDetector: true,
  sentinelCommandTimeout: 2000,
}).on("error", console.error);

readline.createInterface({ input: process.stdin }).on("line", async () => {
  console.log(await client.set("ioredis", "1").catch((error) => error.name));
});
