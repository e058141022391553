//! What is submitted.

use std::time::Duration;

use super::{all, amount, bytes, each, proto, word_or_default};
use crate::model::caller::{Limit, ProcessSettings};
use crate::model::environment::Environment;
use crate::model::error::{Error, Result};
use crate::model::resources::Resources;
use crate::model::spec::{Command, DEFAULT_GRACE, JobSpec, Layout, Mount, RetryPolicy, TaskSpec, Workdir};
use crate::model::text::OsText;
use crate::model::time::micros;
use crate::model::units::Amount;
use proto::job_spec::Layout as WireLayout;

impl From<JobSpec> for proto::JobSpec {
    fn from(spec: JobSpec) -> Self {
        Self {
            name: spec.name,
            tasks: each(spec.tasks),
            layout: match spec.layout {
                Layout::Single => None,
                Layout::Array(array) => Some(WireLayout::Array(array.to_string())),
                Layout::Serial => Some(WireLayout::Serial(proto::Empty {})),
                Layout::Parallel => Some(WireLayout::Parallel(proto::Empty {})),
            },
            cwd: spec.cwd.map(bytes),
            base_env: spec.base_env.map(Into::into),
            umask: spec.umask,
            priority: spec.priority,
            after: each(spec.after),
            after_any: each(spec.after_any),
            idempotency_key: spec.idempotency_key,
            labels: spec.labels.into_iter().collect(),
            autostop: spec.autostop.map(Into::into),
            hooks: each(spec.hooks),
            pool: spec.pool,
            caller: spec.caller.map(Into::into),
        }
    }
}

impl TryFrom<proto::JobSpec> for JobSpec {
    type Error = Error;

    fn try_from(spec: proto::JobSpec) -> Result<Self> {
        Ok(Self {
            name: spec.name,
            tasks: all(spec.tasks)?,
            layout: match spec.layout {
                None => Layout::Single,
                Some(WireLayout::Array(array)) => Layout::Array(array.parse()?),
                Some(WireLayout::Serial(_)) => Layout::Serial,
                Some(WireLayout::Parallel(_)) => Layout::Parallel,
            },
            cwd: spec.cwd.map(OsText::from_bytes),
            base_env: spec.base_env.map(TryInto::try_into).transpose()?,
            umask: spec.umask,
            priority: spec.priority,
            after: each(spec.after),
            after_any: each(spec.after_any),
            idempotency_key: spec.idempotency_key,
            labels: spec.labels.into_iter().collect(),
            autostop: spec.autostop.map(TryInto::try_into).transpose()?,
            hooks: all(spec.hooks)?,
            pool: spec.pool,
            caller: spec.caller.map(TryInto::try_into).transpose()?,
            steering: Default::default(),
        })
    }
}

impl From<TaskSpec> for proto::TaskSpec {
    fn from(task: TaskSpec) -> Self {
        let kill_mode = task.chosen_kill_mode().map(|mode| mode.to_string());
        let (shell, argv) = match task.run {
            Some(Command::Shell(script)) => (Some(bytes(script)), Vec::new()),
            Some(Command::Argv(argv)) => (None, argv.into_iter().map(bytes).collect()),
            None => (None, Vec::new()),
        };
        let (workdir, workdir_git_url, workdir_git_ref) = match task.workdir {
            Some(Workdir::Path(path)) => (Some(bytes(path)), None, None),
            Some(Workdir::Git { url, reference }) => (None, Some(url), reference),
            None => (None, None, None),
        };
        let mount = |mount: Mount| proto::Mount { source: bytes(mount.source), destination: bytes(mount.destination) };
        Self {
            name: task.name,
            setup: task.setup.map(bytes),
            shell,
            argv,
            cleanup: task.cleanup.map(bytes),
            event_callback: task.event_callback.map(bytes),
            skypilot: task.skypilot,
            strict: task.strict,
            env: Some(task.env.into()),
            secrets: Some(task.secrets.into()),
            workdir,
            workdir_git_url,
            workdir_git_ref,
            mounts: task.mounts.into_iter().map(mount).collect(),
            cwd: task.cwd.map(bytes),
            resources: std::iter::once(task.resources).chain(task.fallbacks).map(Into::into).collect(),
            timeout_us: task.timeout.map(micros),
            grace_us: Some(micros(task.grace)),
            kill_mode,
            warn: task.warn.map(|warning| warning.to_string()),
            log_limit: task.log_limit,
            leftovers: Some(task.leftovers.to_string()),
            retries: task.retry.retries,
            retry_delay_us: Some(micros(task.retry.delay)),
            retry_only_on: task.retry.only_on,
            retry_only_on_timeout: task.retry.only_on_timeout,
            retry_always_on: task.retry.always_on,
            nodes: Some(task.nodes),
            auxiliary_us: task.auxiliary.map(micros),
        }
    }
}

impl TryFrom<proto::TaskSpec> for TaskSpec {
    type Error = Error;

    fn try_from(task: proto::TaskSpec) -> Result<Self> {
        let text = OsText::from_bytes;
        let run = match (task.shell, task.argv) {
            (None, argv) if argv.is_empty() => None,
            (None, argv) => Some(Command::Argv(argv.into_iter().map(text).collect())),
            (Some(script), argv) if argv.is_empty() => Some(Command::Shell(text(script))),
            (Some(_), _) => return Err(Error::invalid("a task has both `shell` and `argv`; give one")),
        };
        let workdir = match (task.workdir, task.workdir_git_url) {
            (None, url) => url.map(|url| Workdir::Git { url, reference: task.workdir_git_ref }),
            (Some(path), None) => Some(Workdir::Path(text(path))),
            (Some(_), Some(_)) => {
                return Err(Error::invalid("a task has both `workdir` and `workdir_git_url`; give one"));
            }
        };
        let mut choices = all(task.resources)?.into_iter();
        let delay = task.retry_delay_us.map_or(RetryPolicy::default().delay, Duration::from_micros);
        Ok(Self {
            name: task.name,
            setup: task.setup.map(text),
            run,
            cleanup: task.cleanup.map(text),
            event_callback: task.event_callback.map(text),
            skypilot: task.skypilot,
            strict: task.strict,
            env: task.env.unwrap_or_default().try_into()?,
            secrets: task.secrets.unwrap_or_default().try_into()?,
            workdir,
            mounts: task
                .mounts
                .into_iter()
                .map(|mount| Mount { source: text(mount.source), destination: text(mount.destination) })
                .collect(),
            cwd: task.cwd.map(text),
            resources: choices.next().unwrap_or_default(),
            fallbacks: choices.collect(),
            timeout: task.timeout_us.map(Duration::from_micros),
            grace: task.grace_us.map_or(DEFAULT_GRACE, Duration::from_micros),
            has_chosen_kill_mode: task.kill_mode.is_some(),
            kill_mode: word_or_default(task.kill_mode)?,
            warn: task.warn.map(|warning| warning.parse()).transpose()?,
            log_limit: task.log_limit,
            leftovers: word_or_default(task.leftovers)?,
            retry: RetryPolicy {
                retries: task.retries,
                delay,
                only_on: task.retry_only_on,
                only_on_timeout: task.retry_only_on_timeout,
                always_on: task.retry_always_on,
            },
            nodes: task.nodes.unwrap_or(1),
            auxiliary: task.auxiliary_us.map(Duration::from_micros),
        })
    }
}

impl From<ProcessSettings> for proto::ProcessSettings {
    fn from(ProcessSettings { niceness, limits, cores }: ProcessSettings) -> Self {
        let limits =
            limits.into_iter().map(|(name, Limit { soft, hard })| (name.to_string(), proto::Limit { soft, hard }));
        Self { niceness, limits: limits.collect(), cores }
    }
}

impl TryFrom<proto::ProcessSettings> for ProcessSettings {
    type Error = Error;

    fn try_from(proto::ProcessSettings { niceness, limits, cores }: proto::ProcessSettings) -> Result<Self> {
        let limit = |(name, proto::Limit { soft, hard }): (String, _)| Ok((name.parse()?, Limit { soft, hard }));
        Ok(Self { niceness, limits: limits.into_iter().map(limit).collect::<Result<_>>()?, cores })
    }
}

impl From<Environment> for proto::Environment {
    fn from(variables: Environment) -> Self {
        Self { entries: variables.entries().map(|entry| entry[..entry.len() - 1].into()).collect() }
    }
}

impl TryFrom<proto::Environment> for Environment {
    type Error = Error;

    fn try_from(proto::Environment { entries }: proto::Environment) -> Result<Self> {
        match entries.iter().position(|entry| entry.contains(&0) || !entry.contains(&b'=')) {
            Some(bad) => {
                Err(Error::invalid(format_args!("environment entry {bad} is not NAME=value, or holds a NUL byte")))
            }
            None => Ok(Self::from_block(&entries.join(&0))),
        }
    }
}

impl From<Resources> for proto::Resources {
    fn from(Resources { cpus, memory, gpus }: Resources) -> Self {
        Self { cpus: Some(cpus.as_f64()), memory, gpus: gpus.map(|gpus| gpus.to_string()) }
    }
}

impl TryFrom<proto::Resources> for Resources {
    type Error = Error;

    fn try_from(proto::Resources { cpus, memory, gpus }: proto::Resources) -> Result<Self> {
        Ok(Self {
            cpus: cpus.map_or(Ok(Amount::ONE), amount)?,
            memory,
            gpus: gpus.map(|gpus| gpus.parse()).transpose()?,
        })
    }
}
