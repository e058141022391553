//! Bounds on what users may send. `docs/reliability.md` lists them.

use std::time::Duration;

/// Linux takes at most 128 KiB in one argument or variable. A longer script is passed in pieces.
pub const ARGUMENT_BYTES: usize = 127 * 1024;
/// A program's arguments, or a script. A task file of 1 MiB in UTF-16 can hold this much as UTF-8.
pub const COMMAND_BYTES: usize = 1536 * 1024;
pub const ENVIRONMENT_BYTES: usize = 1024 * 1024;
/// Leaves room in a worker's largest message for the commands.
pub const TASK_BYTES: usize = 12 * 1024 * 1024;
/// What a step takes of that besides its variables.
pub const STEP_BYTES: usize = 16 * 1024;
pub const MOUNTS: usize = 768;
pub const NAME_BYTES: usize = 256;
pub const ARRAY_ELEMENTS: u64 = 1_000_000;
/// All of a sweep's values, and one element's. Each counts two bytes more than it has.
pub const SWEEP_BYTES: usize = 3 << 20;
pub const ELEMENT_BYTES: usize = 16 << 10;
pub const INPUT_BYTES: usize = 1 << 20;
pub const PIPELINE_TASKS: usize = 1000;
/// Up to so many members of a cancelled range that have not started get rows of their own, as a pipeline's tasks must.
/// More are noted in their job's row, which therefore never has many such notes.
pub const CANCELLED_ONE_BY_ONE: usize = PIPELINE_TASKS;
pub const DEPENDENCIES: usize = 10_000;
/// The jobs in one cancel, once its ranges are spelt out for an admin policy.
pub const SHOWN_TO_POLICY: usize = 100_000;
pub const RETRIES: u32 = 1000;
pub const UNFINISHED_JOBS: usize = 1_000_000;
pub const PAGE_JOBS: usize = 1000;
pub const MESSAGE_BYTES: usize = 4 * 1024 * 1024;
/// A handler's input or output, as JSON.
pub const PAYLOAD_BYTES: usize = 3 * 1024 * 1024;
/// Each is the default of a setting.
pub const CONNECTIONS: usize = 4096;
pub const FOLLOWERS: usize = 4096;
/// On each TCP port, whether or not they have shown a token.
pub const PORT_CONNECTIONS: usize = 1024;
pub const PROCESSES_SHOWN: usize = 200;
pub const NODES: usize = 1000;
pub const HOOKS: usize = 32;
pub const LONGEST_DURATION: Duration = Duration::from_secs(3660 * 86_400);
/// On a shared agent. A longer one would undo time limits and preemption.
pub const LONGEST_SHARED_GRACE: Duration = Duration::from_secs(600);
/// On a shared agent: a job's mounts, and the jobs that one cancel names.
pub const SHARED_LIST: usize = 10_000;
pub const EXIT_CODES: usize = 1024;
pub const CLEANUP_LIMIT: Duration = Duration::from_secs(60);
pub const LEAST_LOG_LIMIT: u64 = 1024;
/// Over all of a job's tasks.
pub const FALLBACKS: usize = 10_000;
/// Of one task. Each bucket takes a process.
pub const STORAGE_MOUNTS: usize = 64;
