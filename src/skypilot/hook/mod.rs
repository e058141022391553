//! The hook in the runtime's Python, through which SkyPilot's default SSH mode reaches headlet.
//!
//! It does nothing for a user whose own folder has no link to the program, and whenever the program
//! fails or declines, Python goes on as if there were no hook.

pub mod gate;

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

use super::node::Node;
use crate::model::error::{Doing, Result};
use crate::process::identity::{self, Process};
use crate::store::home::{create_private, replace};

/// What the program prints when Python is to go no further.
pub const TAKEN: &str = "taken";
/// In the order in which they are written: the last one switches the others on.
const FILES: [(&str, &str); 3] = [
    ("_headlet_warm.py", include_str!("warm.py")),
    ("_headlet_hook.py", include_str!("hook.py")),
    (SWITCH, "import _headlet_hook\n"),
];
const SWITCH: &str = "headlet_hook.pth";

fn link(node: &Node) -> PathBuf {
    node.own_folder().join("program")
}

pub fn is_in_place(node: &Node) -> bool {
    link(node).exists() && node.runtime.site.as_ref().is_none_or(|site| site.join(SWITCH).exists())
}

pub fn place(node: &Node, program: &Path) -> Result<()> {
    let site = node.runtime.site.as_ref().ok_or("SkyPilot was not found").doing("hook SkyPilot's Python")?;
    create_private(&node.own_folder()).doing(format_args!("create {}", node.own_folder().display()))?;
    // Python may start at any moment, and must never find half a file.
    for (name, text) in FILES {
        let path = site.join(name);
        if std::fs::read(&path).ok().as_deref() != Some(text.as_bytes()) {
            replace(&path, |fresh| std::fs::write(fresh, text))?;
        }
    }
    replace(&link(node), |fresh| std::os::unix::fs::symlink(program, fresh))
}

/// Removes it with all of headlet's own folder, and ends the warm processes.
pub fn remove(node: &Node) -> Result<()> {
    let named_in = |file: PathBuf| std::fs::read_to_string(file).ok()?.trim().parse().ok();
    let pids: Vec<i32> = entries(&node.own_folder(), "warm").filter_map(named_in).collect();
    let hook = node.runtime.site.iter().flat_map(|site| {
        let compiled = entries(&site.join("__pycache__"), "_headlet_");
        FILES.iter().rev().map(|(name, _)| site.join(name)).chain(compiled)
    });
    for file in hook.filter(|file| file.exists()) {
        std::fs::remove_file(&file).doing(format_args!("remove {}", file.display()))?;
    }
    for warm in pids.into_iter().filter_map(|pid| Process::open_if(pid, |_| identity::is_marked(pid, "_headlet_warm")))
    {
        warm.signal(Signal::SIGTERM);
    }
    let folder = Some(node.own_folder()).filter(|folder| folder.exists());
    folder.map_or(Ok(()), std::fs::remove_dir_all).doing(format_args!("remove {}", node.own_folder().display()))
}

fn entries(folder: &Path, prefix: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path())
}
