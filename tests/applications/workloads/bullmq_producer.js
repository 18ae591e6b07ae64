// Runs one job of each type, and prints the results as JSON.
const { setTimeout: sleep } = require("node:timers/promises");
const { FlowProducer, Queue, QueueEvents } = require("bullmq");

const options = { connection: { url: process.env.REDIS_URL } };

async function main() {
  const queue = new Queue("orders", options);
  const flows = new FlowProducer(options);
  const events = new QueueEvents("orders", { ...options, lastEventId: "0" });
  await events.waitUntilReady();
  const waitForResult = (job) => job.waitUntilFinished(events).catch((error) => error.message);
  const runJob = async (...job) => waitForResult(await queue.add(...job));
  const buildSquareJobs = (count) => Array.from({ length: count }, (_, n) => ({ name: "square", data: { n } }));
  const report = {};

  await queue.pause();
  const jobs = await queue.addBulk(buildSquareJobs(50).map((job, n) => ({ ...job, opts: { priority: n % 3 } })));
  const addDeduplicatedJob = () => queue.add("square", { n: 3 }, { deduplication: { id: "once" } });
  report.deduplicated = (await addDeduplicatedJob()).id === (await addDeduplicatedJob()).id;
  report.heldWhilePaused = await queue.count();
  await queue.resume();
  report.squares = [];
  for (const job of jobs) report.squares.push(await waitForResult(job));
  report.progress = (await queue.getJob(jobs[0].id)).progress;
  report.logs = (await queue.getJobLogs(jobs[0].id)).logs;

  const children = buildSquareJobs(5).map((child) => ({ ...child, queueName: "orders" }));
  report.flow = await waitForResult((await flows.add({ name: "total", queueName: "orders", children })).job);
  report.delayed = await runJob("square", { n: 12 }, { delay: 100 });
  report.retried = await runJob("flaky", {}, { attempts: 5, backoff: 20 });
  report.failed = await runJob("fail", {});

  await queue.upsertJobScheduler("tick", { every: 50, limit: 3 }, { name: "square", data: { n: 1 } });
  while ((await queue.getCompletedCount()) < 62) await sleep(20);
  while ((await queue.getWorkersCount()) < 2) await sleep(20);
  report.counts = await queue.getJobCounts("completed", "failed", "active", "waiting", "delayed");

  await events.close();
  await queue.obliterate();
  await Promise.all([queue.close(), flows.close()]);
  console.log(JSON.stringify(report));
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
