"""A job, a queued call and warm workers. It needs only the package, and starts an agent if none is running."""

import headlet

job = headlet.submit("echo hello from job $HEADLET_JOB_ID", name="hello")
for line in job.logs(follow=True):
    print(line, end="")
job.wait(check=True)

with headlet.Executor(memory="100MB", retries=2) as queue:
    future = queue.submit(sum, range(101))
    print(f"job {future.id} gave {future.result()}")

with headlet.Executor(max_workers=2, burst_workers=4) as pool:
    print(list(pool.map(lambda n: n * n, range(5))))
