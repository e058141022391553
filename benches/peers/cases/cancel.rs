//! From the start of a cancel command until it has returned and the job's whole tree is gone.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::commands::{Run, SLEEP, find, settle};
use crate::options::Options;
use crate::processes::{await_readable, pidfd};
use crate::queues::{Gflow, Peer, Queue};
use crate::sandbox::Sandbox;
use crate::table::{Table, milliseconds};
use crate::{Result, SLOTS};

const TREE: [&str; 2] = ["/bin/sh", "tree.sh"];

pub fn measure(options: &Options) -> Result {
    let children = options.size(99);
    let script = format!("{} &\n", SLEEP.join(" ")).repeat(children) + "wait\n";
    let mut table = Table::new(format!("Cancel a tree of {} processes, ms", children + 1));
    for run in 0..options.runs {
        let sandbox = Sandbox::new()?;
        std::fs::write(sandbox.file(TREE[1]), &script)?;
        let root = sandbox.command(TREE[0]).arg(TREE[1]).process_group(0).background()?;
        let mut kill = sandbox.command(find("kill")?);
        kill.args(["-TERM", "--", &format!("-{}", root.0.id())]);
        table.record("group kill", until_gone(&sandbox, children, kill)?);
        for peer in Peer::in_run(run) {
            let (row, queue): (_, Box<dyn Queue>) = match peer {
                // In tmux it only types Ctrl-C, which a script's background children ignore.
                Peer::Gflow => ("gflow, without tmux", Box::new(Gflow::start_without_tmux(SLOTS)?)),
                _ => (peer.name(), peer.start(SLOTS)?),
            };
            std::fs::write(queue.sandbox().file(TREE[1]), &script)?;
            let id = queue.submit_for_id(&TREE)?;
            table.record(row, until_gone(queue.sandbox(), children, queue.cancel(&id))?);
        }
    }
    table.print();
    Ok(())
}

fn until_gone(sandbox: &Sandbox, children: usize, mut cancel: Command) -> Result<f64> {
    let children = sandbox.sleepers(children)?;
    let root = children[0].stat()?.ppid;
    let tree = children.iter().map(|child| child.pid).chain([root]).map(pidfd).collect::<Result<Vec<_>>>()?;
    settle();
    milliseconds(|| {
        cancel.succeed()?;
        tree.iter().try_for_each(await_readable)
    })
}
