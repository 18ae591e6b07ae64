const { Worker } = require("bullmq");

const processors = {
  square: async (job) => {
    await job.updateProgress(50);
    await job.log("halfway");
    return job.data.n ** 2;
  },
  total: async (job) => Object.values(await job.getChildrenValues()).reduce((a, b) => a + b),
  flaky: async (job) => {
    if (job.attemptsMade < 2) throw new Error("try again");
    return job.attemptsMade;
  },
  fail: async () => {
    throw new Error("no such order");
  },
};

new Worker("orders", (job) => processors[job.name](job), {
  connection: { url: process.env.REDIS_URL },
  concurrency: 4,
}).on("error", (error) => {
  console.error(error);
  process.exit(1);
});
