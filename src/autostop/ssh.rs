//! Counting SSH sessions.

use std::collections::{HashMap, HashSet};

use crate::process::{identity, tree};

/// The terminals held by descendants of an SSH server. This reads the whole process table.
///
/// A connection without a terminal, such as a tunnel, keeps nothing awake.
pub fn sessions() -> usize {
    let processes: HashMap<i32, _> =
        tree::all_processes().filter(identity::is_live).map(|stat| (stat.pid, stat)).collect();
    // OpenSSH 9.8 and later hand each connection to `sshd-session`.
    let is_server = |name: &str| matches!(name, "sshd" | "sshd-session" | "dropbear");
    let on_terminals = processes.values().filter(|stat| stat.tty_nr != 0).filter(|stat| {
        // Pids reused during the scan could make a loop, so the climb is bounded.
        let mut ancestors =
            std::iter::successors(processes.get(&stat.ppid), |above| processes.get(&above.ppid)).take(256);
        // A server started by hand shares its starter's terminal, which is no SSH session.
        ancestors.any(|above| is_server(&above.comm) && above.tty_nr != stat.tty_nr)
    });
    on_terminals.map(|stat| stat.tty_nr).collect::<HashSet<_>>().len()
}
