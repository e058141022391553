//! `headlet doctor`.

use std::path::Path;

use nix::sys::resource::{Resource, getrlimit};
use serde_json::{Value, json};

use super::daemon::Flags;
use super::output::{self, CommandResult, Fields};
use super::session::Session;
use super::systemd::{self, LogoutRisk};
use crate::fit::model::Cluster;
use crate::model::text::counted;
use crate::model::units::{GIB, format_size};
use crate::process::cgroup;
use crate::process::identity::Process;
use crate::process::machine::probe::OWN_PROGRAM;
use crate::store::home::{Home, is_on_nfs};
use crate::store::room::{floor, takers};
use crate::{Capacity, Containment, Result, ray};

const FILES_WANTED: u64 = 8192;
const WATCHES_WANTED: u64 = 8192;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet doctor")]
pub struct Args {
    /// Print a JSON object, with the finding and the advice for each topic
    #[arg(long)]
    json: bool,
}

/// What applies here, and how it could be better.
pub type Finding = (String, Option<&'static str>);

/// With no agent running, it speaks of the one that a command would start.
pub async fn run(session: &Session, Args { json }: Args) -> CommandResult {
    let is_shared = session.home.is_shared();
    let mut settings =
        if is_shared { crate::Settings::default() } else { Flags::remembered(&session.home).settings()? };
    let info = match session.info_if_running().await? {
        // This time the agent looks at its GPUs.
        Some(_) => Some(session.running().await?.info().await?),
        None => None,
    };
    let has_cgroups = info.as_ref().map_or_else(
        || settings.cgroups != Some(false) && cgroup::writable_parent().is_some(),
        |info| info.containment == Containment::Cgroup,
    );
    let capacity = info.as_ref().map_or_else(|| settings.capacity(OWN_PROGRAM.as_ref()), |info| info.capacity.clone());
    if let Some(ray) = info.as_ref().and_then(|info| info.ray.clone()) {
        settings.ray = Some(ray.address);
        settings.ray_python = Some(ray.python.as_path().into());
    }
    let cluster = settings
        .ray
        .as_ref()
        .map(|address| ray::link(address, settings.ray_python.as_deref(), &session.home).and_then(ray::survey));
    let agent = match &info {
        Some(info) => format!(
            "version {}, pid {}{}",
            info.version,
            info.pid,
            if is_shared { ", shared by all users" } else { "" }
        ),
        None if is_shared => "shared by all users, and not running; an admin must start it".into(),
        None => "not running; the first command that needs one starts it".into(),
    };
    let is_stale = info.as_ref().is_some_and(|info| info.version != env!("CARGO_PKG_VERSION"));
    let replace_it = match is_shared {
        true => "it is another version than this command; an admin can restart it, and jobs go on",
        false => "it is another version than this command; `headlet shutdown` replaces it, and jobs go on",
    };
    let notices: Vec<_> = match &info {
        Some(info) => info.notices.iter().chain(&info.load.storage_problem).collect(),
        None => capacity.gpu_problems.iter().collect(),
    };
    let mut findings = vec![
        ("agent", (agent, is_stale.then_some(replace_it))),
        ("containment", containment(has_cgroups)),
        ("enforcement", enforcement(info.as_ref().map(|info| info.enforcement), settings.enforce == Some(true))),
        ("logout", logout(systemd::logout_risk(info.as_ref().map_or(std::process::id() as i32, |info| info.pid)))),
        ("kernel", kernel()),
        ("resources", resources(&capacity)),
        ("ray", on_ray(cluster)),
        ("state", state(&session.home, info.as_ref().is_some_and(|info| info.load.storage_problem.is_some()))),
        ("limits", limits()),
    ];
    if is_shared {
        findings = on_a_shared_machine(findings, info.is_some(), has_cgroups).await;
    }
    let findings = findings.into_iter();
    #[cfg(feature = "skypilot")]
    let findings = findings.chain(super::skylet::doctor::finding().map(|finding| ("skypilot", finding)));
    if json {
        let topics = findings.map(|(name, (finding, advice))| (name, json!({"finding": finding, "advice": advice})));
        return output::json(&Value::from_iter(topics.chain([("notices", json!(notices))])));
    }
    let mut fields = Fields::default();
    for (name, (finding, advice)) in findings {
        fields.add(name, finding);
        fields.maybe("", advice.map(|advice| format!("-> {advice}")));
    }
    fields.list("notices", notices);
    fields.print()
}

/// Leaves out what is about a personal agent, and a stopped agent's settings, which only root may read.
async fn on_a_shared_machine(
    mut findings: Vec<(&'static str, Finding)>,
    is_running: bool,
    has_cgroups: bool,
) -> Vec<(&'static str, Finding)> {
    findings.retain(|(name, _)| !["ray", "limits"].contains(name) && (is_running || *name == "agent"));
    for (name, (_, advice)) in &mut findings {
        *advice = match *name {
            "containment" if !has_cgroups => {
                Some("for cgroups too, an admin runs it from headlet-shared.service, with `cgroups` on")
            }
            "enforcement" => advice
                .and(Some("the kernel keeps limits under headlet-shared.service, with cgroup v2 and `enforce` on")),
            "resources" => {
                advice.and(Some("if it has GPUs, an admin can declare them with `gpus` in /etc/headlet/config.toml"))
            }
            _ => *advice,
        };
    }
    if let Ok(own) = Home::from_env().map(|own| own.path().to_owned())
        && !Home::at(&own).is_shared()
        && crate::Client::connect_to(&own).await.is_ok()
    {
        let finding = format!("an agent of your own runs too, in {}", own.display());
        findings
            .push(("personal", (finding, Some("set HEADLET_HOME to that folder to see its jobs, or to shut it down"))));
    }
    findings
}

fn containment(has_cgroups: bool) -> Finding {
    match has_cgroups {
        true => ("subreapers and cgroups: even what a job starts under sudo is ended".into(), None),
        false => (
            "subreapers: every process of a job is ended, unless it has become another user's".into(),
            Some(
                "for cgroups too, run `sudo loginctl enable-linger $USER`, and then the agent from the systemd unit, or under \
                 `systemd-run --user --scope -p Delegate=yes`",
            ),
        ),
    }
}

fn enforcement(running: Option<crate::Enforcement>, is_wanted: bool) -> Finding {
    use crate::Enforcement::{Cgroup, Watch};
    match running {
        Some(Cgroup) => ("cgroups: the kernel limits each job's memory, and weighs its CPU time".into(), None),
        Some(Watch) => (
            "watching: a job is ended soon after it passes its memory, and CPU time is not weighed".into(),
            Some(
                "for the kernel to do both, run the agent under systemd, with cgroup v2 and its memory and cpu controllers",
            ),
        ),
        None if is_wanted => ("on; whether by cgroups or by watching is settled when the agent starts".into(), None),
        _ => ("off: CPUs and memory are only reserved".into(), Some("`headlet agent --enforce` makes them limits")),
    }
}

fn logout(risk: Option<LogoutRisk>) -> Finding {
    match risk {
        None => ("jobs go on when you log out".into(), None),
        Some(LogoutRisk::EndsWithItsLogin) => (
            "jobs end with the login that started the agent, since logind has KillUserProcesses on".into(),
            Some("run `sudo loginctl enable-linger $USER`, and the agent from the systemd unit"),
        ),
        Some(LogoutRisk::EndsWithTheLastLogin) => (
            "jobs end with your last login, since systemd then stops all that it runs for you".into(),
            Some("run `sudo loginctl enable-linger $USER`"),
        ),
    }
}

fn kernel() -> Finding {
    let has_pidfds = Process::open_if(std::process::id() as i32, |_| true).is_some_and(|me| me.pidfd().is_some());
    match (has_pidfds, Path::new("/proc/thread-self/children").exists()) {
        (true, true) => ("has pidfds, and lists each process's children".into(), None),
        (false, _) => ("has no pidfds, so some ends are polled for".into(), Some("Linux 5.3 or later has them")),
        (_, false) => (
            "does not list children, so a cancel reads the whole process table".into(),
            Some("a kernel with CONFIG_PROC_CHILDREN does"),
        ),
    }
}

fn resources(capacity: &Capacity) -> Finding {
    let has_devices = Path::new("/dev/nvidiactl").exists();
    let advice = match (capacity.gpus.is_empty(), has_devices) {
        (true, true) => Some(
            "there is an NVIDIA device, but no GPU was found: check `nvidia-smi`, or declare them with `headlet agent --gpus 0,1`",
        ),
        (true, false) => Some(
            "if it has GPUs that neither NVIDIA's driver nor AMD's reports, declare them with `headlet agent --gpus 0,1`",
        ),
        _ => None,
    };
    (format!("{capacity}"), advice)
}

fn on_ray(cluster: Option<Result<Cluster>>) -> Finding {
    match cluster {
        None => ("none, so jobs have one node".into(), Some("for more, start the agent with `--ray ADDRESS`")),
        Some(Ok(cluster)) => (counted(cluster.nodes.len(), "node"), None),
        Some(Err(error)) => (
            error.to_string(),
            Some("check `ray status`, and that ray_python is a Python with the cluster's version of Ray"),
        ),
    }
}

fn state(home: &Home, is_troubled: bool) -> Finding {
    let path = home.path();
    let nearest = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
    let disk = rustix::fs::statvfs(nearest).ok();
    let free = disk.as_ref().map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
    let is_short = is_troubled || free < GIB || disk.as_ref().is_some_and(floor::lacks_files);
    let advice = match () {
        () if is_on_nfs(nearest) => Some("it is on NFS; set HEADLET_HOME to a folder on a local disk"),
        () if is_short => Some("logs and snapshots go there; `headlet prune` frees space, and HEADLET_HOME moves it"),
        () => None,
    };
    match is_short.then(|| takers::describe(home)).flatten() {
        Some(takers) => (format!("{}; {takers}", path.display()), advice),
        None => (format!("{}, with {} free", path.display(), format_size(free)), advice),
    }
}

fn limits() -> Finding {
    let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(_, hard)| hard);
    let watches = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches")
        .ok()
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or(0);
    let advice = match () {
        () if files < FILES_WANTED => {
            Some("each running job and each client takes an open file; raise the hard limit (`ulimit -Hn`)")
        }
        () if watches < WATCHES_WANTED => {
            Some("logs are polled once the watches run out; raise fs.inotify.max_user_watches")
        }
        () => None,
    };
    (format!("{files} open files, {watches} inotify watches"), advice)
}
