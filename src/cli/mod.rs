//! The command line: one file for each command, all clients of the gRPC API like any other.
//!
//! Results and job output go to stdout; headlet's own messages go to stderr.

mod agent;
mod arguments;
mod attach;
mod autostop;
mod bar;
mod cancel;
mod check;
mod contain;
mod control;
mod daemon;
mod doctor;
mod edit;
mod fit;
mod gaps;
mod hints;
mod info;
mod job_args;
mod logs;
mod manual;
mod members;
mod moment;
mod names;
mod output;
mod prune;
mod python;
mod queue;
mod reap;
mod reloading;
mod requests;
mod run;
mod serve;
mod session;
mod shortcuts;
#[cfg(feature = "skypilot")]
mod skylet;
mod starter;
mod status;
mod storage;
mod submit;
mod sweep_args;
mod systemd;
mod table;
mod terminal_log;
mod upkeep;
mod usage;
mod user_terminal;
mod wait;
mod whose;

use std::pin::{Pin, pin};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::output::{CommandResult, Failure, note};
use self::session::Session;
use crate::model::error::Doing;

/// Queues jobs on this machine, runs them, and leaves no process behind.
#[derive(Parser)]
#[command(name = "headlet", version, after_help = "Example:\n  headlet run -c 'echo hello'")]
struct Cli {
    /// For the Python package: report a failure as a line of JSON
    #[arg(long, hide = true)]
    json_errors: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Submit a job, stream its log, and exit with its code. Ctrl-C cancels it
    Run(run::Args),
    /// Submit a job, and print its id
    Submit(job_args::JobArgs),
    /// List unfinished jobs
    Queue(queue::Args),
    /// Show one job in full, with why it waits or ended
    Status(status::Args),
    /// Print a job's output
    Logs(logs::Args),
    /// Return to a job's terminal
    Attach(attach::Args),
    /// Wait until jobs are over; exit 0 only if all succeeded
    Wait(wait::Args),
    /// End jobs, and wait until their processes are gone
    Cancel(cancel::Args),
    /// Submit a finished job again, perhaps with changes
    Rerun(edit::RerunArgs),
    /// Change what a job reserves or waits for, its time limit, or an array's cap
    Edit(edit::Args),
    #[command(flatten)]
    Control(control::Control),
    /// Remove finished jobs and their logs
    Prune(prune::Args),
    /// List and delete the folders that task files keep from job to job
    Storage(storage::Args),
    /// Show CPU and GPU hours by user and name
    Usage(usage::Args),
    /// Show how a task file is understood, without running it
    Check(check::Args),
    /// Say whether a task can ever be placed: here, on Ray, or on Kubernetes
    Fit(fit::Args),
    /// Keep replicas of a server up, behind a load balancer
    #[command(subcommand)]
    Serve(serve::Serve),
    /// Keep workers prepared for the jobs that are submitted with --pool
    #[command(subcommand)]
    Pool(serve::Pool),
    /// List, follow and cancel named requests
    Requests(requests::Args),
    /// Stop the machine when it is idle, or show the countdown
    Autostop(autostop::Args),
    /// Run the agent in the foreground
    Agent(agent::Args),
    /// Run the agent in place of SkyPilot's skylet
    #[cfg(feature = "skypilot")]
    Skylet(skylet::Args),
    #[cfg(feature = "skypilot")]
    #[command(hide = true)]
    SkypilotJob(skylet::internal::KeeperArgs),
    #[cfg(feature = "skypilot")]
    #[command(hide = true, subcommand)]
    SkypilotHook(skylet::internal::HookCommand),
    #[command(hide = true, subcommand)]
    Python(python::Command),
    /// Show how the agent stands
    Info(info::Args),
    #[command(flatten)]
    Upkeep(upkeep::Upkeep),
    /// Stop the agent; running jobs go on
    Shutdown(control::ShutdownArgs),
    /// With no agent: run a program, and end its whole tree when it or its caller ends
    Contain(contain::Args),
    /// With no agent: end a running process's tree when it or its parent ends
    Reap(reap::Args),
    /// Say what containment, GPUs, Ray and limits apply here, and how to improve them
    Doctor(doctor::Args),
    /// Print a script that completes commands and flags
    Completions(manual::CompletionArgs),
    /// Print the manual page
    Man(manual::ManArgs),
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    let words = arguments::take();
    crate::process::sys::keep_ended_children();
    let cli = match shortcuts::parse(words.get(1..).unwrap_or_default()) {
        Some(command) => Cli { json_errors: false, command },
        None => parse_in_full(words),
    };
    let result = dispatch(cli.command);
    user_terminal::restore();
    match result {
        Ok(code) => code.into(),
        Err(Failure::ReaderLeft) => ExitCode::SUCCESS,
        Err(Failure::Error(error)) if cli.json_errors => {
            python::note_error(&error);
            ExitCode::FAILURE
        }
        Err(Failure::Error(error)) => {
            note(error);
            ExitCode::FAILURE
        }
    }
}

// Here and below, inlining would add up the stack frames of all commands, and each would fault in those pages.
#[inline(never)]
fn parse_in_full(words: Vec<std::ffi::OsString>) -> Cli {
    Cli::try_parse_from(words).unwrap_or_else(|error| hints::with_likely_meaning(error).exit())
}

fn dispatch(command: Command) -> CommandResult {
    match command {
        Command::Run(args) => as_client(async |session| run::run(session, args).await),
        Command::Submit(args) => as_client(async |session| submit::run(session, args).await),
        Command::Queue(args) => as_client(async |session| queue::run(session, args).await),
        Command::Status(args) => as_client(async |session| status::run(session, args).await),
        Command::Logs(args) => as_client(async |session| logs::run(session, args).await),
        Command::Wait(args) => as_client(async |session| wait::run(session, args).await),
        Command::Cancel(args) => as_client(async |session| cancel::run(session, args).await),
        Command::Rerun(args) => as_client(async |session| edit::rerun(session, args).await),
        Command::Edit(args) => as_client(async |session| edit::run(session, args).await),
        Command::Attach(args) => as_client(async |session| attach::run(session, args).await),
        Command::Prune(args) => as_client(async |session| prune::run(session, args).await),
        Command::Storage(args) => as_client(async |session| storage::run(session, args).await),
        Command::Usage(args) => as_client(async |session| usage::run(session, args).await),
        Command::Control(command) => as_client(async |session| control::run(session, command).await),
        Command::Upkeep(command) => as_client(async |session| upkeep::run(session, command).await),
        Command::Fit(args) => as_client(async |session| fit::run(session, args).await),
        Command::Serve(command) => as_client(async |session| serve::serve(session, command).await),
        Command::Pool(command) => as_client(async |session| serve::pool(session, command).await),
        Command::Requests(args) => as_client(async |session| requests::run(session, args).await),
        Command::Autostop(args) => as_client(async |session| autostop::run(session, args).await),
        Command::Info(args) => as_client(async |session| info::run(session, args).await),
        Command::Shutdown(args) => as_client(async |session| control::shutdown(session, args).await),
        Command::Doctor(args) => as_client(async |session| doctor::run(session, args).await),
        Command::Completions(args) => manual::completions(args),
        Command::Man(args) => manual::man(args),
        Command::Check(args) => check::run(args),
        Command::Agent(args) => agent::run(args),
        #[cfg(feature = "skypilot")]
        Command::Skylet(args) => skylet::run(args),
        #[cfg(feature = "skypilot")]
        Command::SkypilotJob(args) => skylet::internal::keep(args),
        #[cfg(feature = "skypilot")]
        Command::SkypilotHook(command) => skylet::internal::answer_hook(command),
        Command::Python(command) => python::run(command),
        Command::Contain(args) => contain::run(args),
        Command::Reap(args) => reap::run(args),
    }
}

#[inline(never)]
fn as_client(command: impl AsyncFnOnce(&Session) -> CommandResult) -> CommandResult {
    let session = Session::new()?;
    block_on(command(&session))?
}

fn block_on<T>(work: impl Future<Output = T>) -> crate::Result<T> {
    run_in_place(pin!(work))
}

/// A command's future is large, and tokio would copy it several times.
fn run_in_place<T>(work: Pin<&mut dyn Future<Output = T>>) -> crate::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().doing("start a runtime")?;
    let result = runtime.block_on(work);
    // The process is about to end, which tidies up faster than this would.
    std::mem::forget(runtime);
    Ok(result)
}
