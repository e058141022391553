"""Running Python functions: as queued jobs, or on warm workers.

    caller: Executor ── QueuedCalls ··· files ··· job: run_call
                     └─ WarmPool ── Host ···· job: run_host ── keeper ── worker
                                 └─ Worker ································┘

Pickles go by those files and sockets, from a user's process to the same user's. None passes through the agent.
"""
