//! The command line that creates a task's container, and the file that gives a step its variables.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use nix::unistd::{getegid, geteuid, getgroups};

use super::engine::Traits;
use super::gpus::{ContainerGpus, lists_inside};
use super::{ContainerEngine, ContainerPlan};
use crate::model::enforcement::Reserved;
use crate::model::environment::Environment;
use crate::model::shell;
use crate::mounts::plan::Bind;

/// Where headlet's own files are in the container.
pub const CONTROL: &str = "/.headlet";
const HOME: &str = "/root";
/// Where SkyPilot runs a task.
const SKY_WORKDIR: &str = "/root/sky_workdir";

/// What only the machine that runs the container knows.
pub struct Setting<'a> {
    pub engine: ContainerEngine,
    pub name: &'a str,
    pub directory: &'a Path,
    pub control: &'a Path,
    pub binds: &'a [Bind],
    pub gpus: &'a ContainerGpus,
    pub traits: &'a Traits,
    /// `None` for root, who needs none.
    pub groups: Option<Groups>,
    pub memory: u64,
    /// As `--ulimit` takes them.
    pub limits: Vec<String>,
}

pub struct Groups {
    pub own: u32,
    pub others: Vec<u32>,
}

impl Groups {
    pub fn of_user() -> Self {
        let own = getegid().as_raw();
        let all = getgroups().unwrap_or_default().into_iter().map(|group| group.as_raw());
        Self { own, others: all.filter(|&group| group != own).collect() }
    }

    pub fn unless_root() -> Option<Self> {
        (!geteuid().is_root()).then(Self::of_user)
    }
}

/// Root, with the user's groups. Those open what root's rights do not: all files under podman, and NFS under docker.
fn identity(plan: &ContainerPlan, setting: &Setting<'_>) -> Vec<String> {
    let root = String::from("--user=0:0");
    // podman takes no other group beside these.
    let adds_groups = plan.options.iter().any(|option| option.starts_with("--group-add"));
    match &setting.groups {
        Some(Groups { own, others }) if setting.engine == ContainerEngine::Docker && !setting.traits.is_rootless => {
            others.iter().map(|group| format!("--group-add={group}")).chain([format!("--user=0:{own}")]).collect()
        }
        Some(_) if setting.traits.runs_crun && !adds_groups => vec![root, "--group-add=keep-groups".into()],
        _ => vec![root],
    }
}

/// The job's directory keeps its path, unless that would hide a part of the image.
pub fn directory_inside(directory: &Path) -> &Path {
    let is_the_images = ["/usr", "/etc", "/bin", "/lib"].iter().any(|system| directory.starts_with(system));
    if directory.components().count() > 2 && !is_the_images { directory } else { Path::new(SKY_WORKDIR) }
}

/// All of `create` that comes before the image.
pub fn creation(plan: &ContainerPlan, setting: &Setting<'_>) -> Vec<OsString> {
    let Setting { engine, name, gpus, .. } = *setting;
    let mut options = vec![
        format!("--name={name}"),
        "--network=host".into(),
        // Without it, removing a container that still runs would wait.
        "--stop-timeout=0".into(),
        "--entrypoint=sh".into(),
        "--log-driver=none".into(),
        "--no-healthcheck".into(),
        "--security-opt=label=disable".into(),
        // Data loaders share their batches there, and the default is 64 MB.
        format!("--shm-size={}", setting.memory),
    ];
    options.extend(setting.limits.iter().map(|limit| format!("--ulimit={limit}")));
    options.extend(identity(plan, setting));
    // A daemon that hung during a forced cancel then removes the container by itself.
    options.extend((engine == ContainerEngine::Docker).then(|| "--rm".into()));
    if engine == ContainerEngine::Podman && setting.traits.runs_crun {
        options.push("--cgroups=disabled".into());
    } else if let Some(bytes) = plan.reserved.and_then(Reserved::memory_limit) {
        // The default allows as much again in swap.
        options.extend([format!("--memory={bytes}"), format!("--memory-swap={bytes}")]);
    }
    options.extend(gpus.options(engine));
    let mut arguments: Vec<OsString> = options.into_iter().map(Into::into).collect();
    for (inside, (source, read_only)) in mounts(plan, setting) {
        arguments.push(bind(source, &inside, read_only));
    }
    arguments.extend(plan.options.iter().map(Into::into));
    arguments
}

/// `~` and `~/sky_workdir` mean other paths in the container, so what is within them is at both.
fn mounts<'a>(plan: &ContainerPlan, setting: &Setting<'a>) -> BTreeMap<PathBuf, (&'a Path, bool)> {
    let directory = setting.directory;
    let mut mounts = BTreeMap::from([(CONTROL.into(), (setting.control, false))]);
    for inside in [directory_inside(directory), Path::new(SKY_WORKDIR)] {
        mounts.insert(inside.into(), (directory, false));
    }
    let home = plan.home.as_ref().map(|home| home.as_path());
    for Bind { source, destination, read_only } in setting.binds {
        let moved = |(from, to): (Option<&Path>, &str)| {
            let rest = destination.as_path().strip_prefix(from.filter(|from| from.parent().is_some())?).ok()?;
            Some(Path::new(to).join(rest).components().collect())
        };
        let others = [(home, HOME), (Some(directory), SKY_WORKDIR)].into_iter().filter_map(moved);
        for inside in others.chain([destination.as_path().to_owned()]) {
            mounts.insert(inside, (source.as_path(), *read_only));
        }
    }
    mounts
}

pub fn bind(source: &Path, inside: &Path, read_only: bool) -> OsString {
    let fields = [field("source", source), field("target", inside)];
    let end: &[u8] = if read_only { b",readonly" } else { b"" };
    OsString::from_vec([b"--mount=type=bind,", &fields.join(&b',')[..], end].concat())
}

/// Both engines read `--mount` as a line of CSV.
fn field(name: &str, path: &Path) -> Vec<u8> {
    let pieces: Vec<&[u8]> = path.as_os_str().as_bytes().split(|&byte| byte == b'"').collect();
    let field = [name.as_bytes(), b"=", &pieces.join(&b"\"\""[..])].concat();
    if field.iter().any(|byte| b",\"\n".contains(byte)) { [b"\"", &field[..], b"\""].concat() } else { field }
}

/// A script that exports the task's own variables among `env`, which is the step's.
pub fn exports(plan: &ContainerPlan, env: &Environment, directory: &Path) -> Vec<u8> {
    let values = env.by_name();
    let own = plan.variables.iter().filter_map(|name| Some((name.as_os_str(), *values.get(name.as_os_str())?)));
    let mut inside: Environment = own.collect();
    inside.set("PWD", directory_inside(directory));
    let inside = inside.overlaid(&lists_inside(env));
    let is_kept = |name: &&OsStr| values.contains_key(OsStr::new(&format!("{}{}", shell::KEPT_PREFIX, name.display())));
    let inside = shell::guarded_from_bashrc(&inside, inside.iter().map(|(name, _)| name).filter(is_kept));
    let mut script = Vec::new();
    for (name, value) in inside.iter().filter(|(name, _)| is_shell_name(name.as_bytes())) {
        script.extend([b"command export ", name.as_bytes(), b"=", &quoted(value.as_bytes()), b"\n"].concat());
    }
    script
}

/// As one word of a script, whatever its bytes.
pub fn quoted(word: &[u8]) -> Vec<u8> {
    let pieces: Vec<&[u8]> = word.split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}

fn is_shell_name(name: &[u8]) -> bool {
    name.first().is_some_and(|first| !first.is_ascii_digit())
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan() -> ContainerPlan {
        ContainerPlan {
            image: "i".into(),
            engines: Vec::new(),
            options: Vec::new(),
            variables: Vec::new(),
            home: Some("/home/me".into()),
            reserved: None,
            submitted: None,
            has_terminal: false,
            kill_mode: Default::default(),
            leftovers: Default::default(),
            grace: Default::default(),
        }
    }

    fn line(engine: ContainerEngine, binds: &[Bind]) -> String {
        let (directory, control) = (Path::new("/tmp"), Path::new("/w"));
        let limits = Vec::new();
        let setting = Setting {
            engine,
            name: "n",
            directory,
            control,
            binds,
            gpus: &ContainerGpus::default(),
            traits: &Traits::default(),
            groups: None,
            memory: 1,
            limits,
        };
        creation(&plan(), &setting).join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn a_path_adds_no_option_and_hides_no_part_of_the_image() {
        let bind = Bind { source: "/a,ro=\"b".into(), destination: "/home/me/x".into(), read_only: true };
        let line = line(ContainerEngine::Podman, &[bind]);
        assert!(line.contains(r#"type=bind,"source=/a,ro=""b",target=/root/x,readonly"#), "{line}");
        assert!(line.contains("source=/tmp,target=/root/sky_workdir") && !line.contains("target=/tmp"), "{line}");
    }
}
