//! `headlet status`.

use super::names::JobName;
use super::output::{self, CommandResult, Fields, elapsed, progress, when};
use super::session::Session;
use crate::model::text::shorten;
use crate::model::time::brief;
use crate::model::units::format_size;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet status 7 --json")]
pub struct Args {
    /// The job, by id or name, or one member of it, such as 7.3
    id: JobName,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(session: &Session, Args { id, json }: Args) -> CommandResult {
    let id = id.resolve(session).await?;
    let job = session.call(async |client| client.job(id).await).await?;
    if json {
        return output::json(&job);
    }
    let mut fields = Fields::default();
    fields.add("job", job.reference());
    fields.maybe("name", job.name.as_ref());
    fields.maybe("user", job.user.as_ref().filter(|_| session.home.is_shared() || session.remote.is_some()));
    fields.add("state", job.state);
    fields.maybe("reason", job.reason.as_ref());
    for warning in &job.warnings {
        fields.add("warning", warning);
    }
    fields.maybe("exit code", job.exit_code);
    fields.maybe(
        "members",
        job.members.as_ref().map(|counts| format!("{} (`headlet queue {id}` lists them)", progress(counts))),
    );
    fields.add("command", &job.command);
    fields.list("values", job.values.iter().map(|(name, value)| format!("{name}={value}")));
    fields.maybe("rerun of", job.rerun_of);
    fields.add("directory", &job.cwd);
    fields.add("reserves", &job.resources);
    fields.maybe("time limit", job.timeout.map(brief));
    let has_terminal = matches!(job.stdin, Some(crate::Stdin::Terminal(_))) && !job.state.is_final();
    fields.maybe("terminal", has_terminal.then(|| format!("`headlet attach {id}` opens it")));
    fields.maybe("tied", job.tied.then_some("to the command that started it"));
    fields.maybe("nodes", Some(job.nodes).filter(|&nodes| nodes > 1));
    for rank in &job.ranks {
        let gpus = (!rank.gpus.is_empty()).then(|| format!("GPU {}", rank.gpus.join(",")));
        let ended = rank.exit_code.map(|code| format!("exit code {code}"));
        fields.list(&format!("rank {}", rank.rank), [Some(rank.address.clone()), gpus, ended].into_iter().flatten());
    }
    fields.list("gpus", &job.gpus);
    for gpu in job.gpu_use.iter().filter(|gpu| gpu.memory_used.is_some()) {
        fields.add(&format!("gpu {}", gpu.id), gpu.described());
    }
    fields.maybe("preemptible", job.preemptible.then_some("yes"));
    fields.maybe("priority", Some(job.priority).filter(|&priority| priority != 0));
    fields.list("labels", job.labels.iter().map(|(name, value)| format!("{name}={value}")));
    fields.maybe("pid", job.pid);
    fields.add("submitted", when(job.submitted_at));
    fields.maybe("started", job.started_at.map(when));
    for change in &job.changes {
        fields.add(&change.kind.as_str().replace('_', " "), format_args!("by {} at {}", change.user, when(change.at)));
    }
    fields.maybe("ended", job.ended_at.map(when));
    fields.maybe("time", elapsed(job.started_at, job.ended_at));
    if job.usage.peak_memory > 0 {
        fields.add(
            "used",
            format_args!("{} of CPU, {} at peak", brief(job.usage.cpu_time), format_size(job.usage.peak_memory)),
        );
    }
    let was_preempted =
        !job.state.is_final() && job.attempts.iter().any(|attempt| attempt.state == crate::JobState::Cancelled);
    for (number, attempt) in (1..).zip(&job.attempts).filter(|_| job.attempts.len() > 1 || was_preempted) {
        let time = elapsed(Some(attempt.started_at), attempt.ended_at).unwrap_or_default();
        fields.add(
            &format!("attempt {number}"),
            format_args!("{}, {time}", attempt.reason.as_deref().unwrap_or(attempt.state.as_str())),
        );
    }
    if job.worker_pid.is_some() {
        let processes = match session.call(async |client| client.processes(id).await).await {
            Err(crate::Error::Forbidden { .. }) => Vec::new(),
            found => found?,
        };
        for (position, process) in processes.iter().enumerate() {
            let cost = format!("{}, {}", brief(process.cpu_time), format_size(process.memory));
            let indent = "  ".repeat(process.depth as usize);
            fields.add(
                if position == 0 { "processes" } else { "" },
                format_args!("{indent}{} {} ({cost})", process.pid, shorten(&process.command, 80)),
            );
        }
    }
    fields.print()
}
