//! Taking a node from Python's skylet, and giving it back.
//!
//! SkyPilot's `attempt_skylet` leaves a skylet alone if the pid file names a process with skylet's
//! module among its arguments, and the version file names the installed version.

use std::fs::File;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketType, sockopt};

use super::files::JobsDb;
use super::model::job::{SkyJob, Status};
use super::node::{Node, USUAL_PORT};
use super::restart::Running;
use crate::model::error::{Doing, Error, Result};
use crate::process::identity::{self, Process};
use crate::process::outsiders::Outsiders;
use crate::process::tree;
use crate::store::home::env_path;

pub const MODULE: &str = "sky.skylet.skylet";
/// The server names skylet's port in this, where clusters share a network.
const PORT_VARIABLE: &str = "SKYPILOT_SKYLET_PORT";
/// Tells the hook that this start is meant for Python's skylet.
pub const STARTS_PYTHONS: &str = "HEADLET_SKYPILOT_GIVING_BACK";
const DEATH_PATIENCE: Duration = Duration::from_secs(10);
/// How long Linux keeps a closed connection, and a little more.
const TIME_WAIT: Duration = Duration::from_secs(65);
const SCHEDULE: &str = "from sky.skylet import job_lib; job_lib.scheduler.schedule_step()";

/// Refuses a node that needs Python's skylet.
pub fn check(node: &Node) -> Result<()> {
    if node.state.join(".sky_slurm_cluster").exists() {
        return Err(Error::invalid("on Slurm, SkyPilot restarts Python's skylet by itself; leave this node as it is"));
    }
    Ok(())
}

/// Commands that take the node or give it back hold this, so that none sees another's work half done.
pub fn await_turn(node: &Node) -> Result<File> {
    let folder = std::fs::create_dir_all(&node.state).and_then(|()| File::open(&node.state));
    folder.and_then(|folder| folder.lock().map(|()| folder)).doing(format_args!("lock {}", node.state.display()))
}

/// The port that SkyPilot's clients dial.
pub fn port(node: &Node) -> Result<u16> {
    match env_path(PORT_VARIABLE) {
        Some(text) => text.to_string_lossy().parse().doing(format_args!("read {PORT_VARIABLE} as a port")),
        None => Ok(node.assigned_port().unwrap_or(USUAL_PORT)),
    }
}

pub fn is_standing_in(node: &Node) -> bool {
    named_by_pid_file(node).is_some_and(|skylet| is_headlet(&skylet))
}

/// Whether the stand-in runs the same file as this process.
pub fn runs_this_program(node: &Node) -> bool {
    let file = |process: &str| std::fs::metadata(format!("/proc/{process}/exe")).map(|exe| (exe.dev(), exe.ino())).ok();
    named_by_pid_file(node).is_some_and(|skylet| file(&skylet.id.pid.to_string()) == file("self"))
}

pub fn has_python_skylet(node: &Node) -> bool {
    !python_skylets(node).is_empty()
}

fn is_headlet(skylet: &Process) -> bool {
    identity::is_marked(skylet.id.pid, "\0skylet\0")
}

fn named_by_pid_file(node: &Node) -> Option<Process> {
    let pid = std::fs::read_to_string(node.state.join("skylet_pid")).ok()?.trim().parse().ok()?;
    Process::open_if(pid, |_| identity::is_marked(pid, MODULE))
}

/// Older versions write no pid file, so theirs are known by their arguments and their home.
fn python_skylets(node: &Node) -> Vec<Process> {
    let is_this_nodes = |pid| {
        let environment = identity::environment(pid);
        ["HOME", "SKY_RUNTIME_DIR"].iter().all(|name| environment.get(name) == std::env::var_os(name).as_deref())
    };
    let is_skylet = |pid| identity::is_marked(pid, &format!("\0-m\0{MODULE}\0")) && is_this_nodes(pid);
    let found = tree::all_processes().filter_map(|stat| Process::open_if(stat.pid, |_| is_skylet(stat.pid)));
    found.chain(named_by_pid_file(node)).filter(|skylet| !is_headlet(skylet)).collect()
}

/// Ends Python's skylet, and takes its port and its files. Its jobs go on.
pub fn take(node: &Node, port: u16) -> Result<Vec<TcpListener>> {
    let skylets = python_skylets(node);
    // On Kubernetes, TERM would run the preemption hooks.
    Outsiders::without_grace(DEATH_PATIENCE)
        .end(|_| skylets.iter().filter(|skylet| skylet.is_alive()).map(|skylet| skylet.id).collect());
    let taken = listen(port).and_then(|(listeners, port)| {
        let files = [("pid", std::process::id()), ("port", port.into()), ("version", node.runtime.version())];
        std::fs::create_dir_all(&node.state).doing(format_args!("create {}", node.state.display()))?;
        for (name, value) in files {
            let path = node.state.join(format!("skylet_{name}"));
            std::fs::write(&path, value.to_string()).doing(format_args!("write {}", path.display()))?;
        }
        Ok(listeners)
    });
    if taken.is_err() && !skylets.is_empty() {
        start_python_skylet(node)?;
    }
    taken
}

fn listen(port: u16) -> Result<(Vec<TcpListener>, u16)> {
    let action = format!("listen on loopback port {port} (`ss -ltnp` shows who has it)");
    // However we end, connections are then reset, and leave nothing in TIME_WAIT: see `await_port`.
    let bind = |address: SocketAddr| {
        let listener = TcpListener::bind(address)?;
        Ok::<_, std::io::Error>(sockopt::set_socket_linger(&listener, Some(Duration::ZERO)).map(|()| listener)?)
    };
    let v4 = bind((Ipv4Addr::LOCALHOST, port).into()).doing(&action)?;
    let port = v4.local_addr().doing(&action)?.port();
    match bind((Ipv6Addr::LOCALHOST, port).into()) {
        Ok(v6) => Ok((vec![v4, v6], port)),
        // Whoever has it would get the calls of clients that try IPv6 first.
        Err(error) if error.kind() == ErrorKind::AddrInUse => Err(error).doing(&action),
        Err(_) => Ok((vec![v4], port)),
    }
}

/// Leaves the files as any skylet can go on from. The caller is not standing in, or has just stopped.
pub fn let_go(node: &Node) -> Result<()> {
    Running::forget(node);
    JobsDb::create(node)?.unpark()
}

/// SkyPilot takes a port with a connection in TIME_WAIT for one that is in use, and starts its
/// skylet on the next, where no client looks.
fn await_port(node: &Node) {
    let port = node.last_port();
    let is_free = |port| {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None);
        socket.and_then(|socket| rustix::net::bind(socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)))).is_ok()
    };
    let give_up = Instant::now() + TIME_WAIT;
    while !port.is_none_or(is_free) && python_skylets(node).is_empty() && Instant::now() < give_up {
        std::thread::sleep(Duration::from_millis(250));
    }
}

pub fn start_python_skylet(node: &Node) -> Result<()> {
    await_port(node);
    if named_by_pid_file(node).is_none() {
        // SkyPilot complains of a pid that has gone.
        let _ = std::fs::remove_file(node.state.join("skylet_pid"));
    }
    let mut python = node.python(&["-m", "sky.skylet.attempt_skylet"]);
    python.env(STARTS_PYTHONS, "1").envs(node.assigned_port().map(|port| (PORT_VARIABLE, port.to_string())));
    node.run_logged(python).doing("start Python's skylet (`sky start` also does)")?;
    hand_queue_to_python(node)
}

/// Gives Python the queued jobs, and has it launch the one whose turn it is. Its skylet would take five minutes to look.
pub fn hand_queue_to_python(node: &Node) -> Result<()> {
    let jobs = JobsDb::open(node)?;
    jobs.unpark()?;
    let unfinished = jobs.unfinished()?;
    if !unfinished.iter().find(|job| job.status == Status::Pending).is_some_and(SkyJob::awaits_launch) {
        return Ok(());
    }
    node.run_logged(node.python(&["-c", SCHEDULE])).doing("have SkyPilot start the next job")
}
