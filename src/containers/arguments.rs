//! The command line that creates a task's container, and the file that gives a step its variables.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::{ContainerEngine, ContainerPlan};
use crate::model::environment::Environment;
use crate::model::launch::VISIBLE_GPUS;
use crate::model::rewriting::ASSIGNED_GPUS;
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
    pub gpus: &'a [&'a str],
    /// Whether podman can leave the container in the job's own cgroup, where its limits and its accounting are.
    pub keeps_cgroup: bool,
    pub memory: u64,
    /// As `--ulimit` takes them.
    pub limits: Vec<String>,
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
        "--user=0:0".into(),
        "--entrypoint=sh".into(),
        "--log-driver=none".into(),
        "--no-healthcheck".into(),
        "--security-opt=label=disable".into(),
        // Data loaders share their batches there, and the default is 64 MB.
        format!("--shm-size={}", setting.memory),
    ];
    options.extend(setting.limits.iter().map(|limit| format!("--ulimit={limit}")));
    match plan.reserved {
        _ if setting.keeps_cgroup => options.push("--cgroups=disabled".into()),
        Some(reserved) => options.extend(reserved.memory_limit().map(|bytes| format!("--memory={bytes}"))),
        None => {}
    }
    match engine {
        ContainerEngine::Docker if !gpus.is_empty() => options.push(format!(r#"--gpus="device={}""#, gpus.join(","))),
        _ => {
            // CUDA's images ask NVIDIA's runtime for every GPU.
            options.push("--env=NVIDIA_VISIBLE_DEVICES=void".into());
            options.extend(gpus.iter().map(|gpu| format!("--device=nvidia.com/gpu={gpu}")));
        }
    }
    let mut arguments: Vec<OsString> = options.into_iter().map(Into::into).collect();
    for (inside, (source, read_only)) in mounts(plan, setting) {
        let fields = [field("source", source), field("target", &inside)];
        let end: &[u8] = if read_only { b",readonly" } else { b"" };
        arguments.push(OsString::from_vec([b"--mount=type=bind,", &fields.join(&b',')[..], end].concat()));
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
    if values.contains_key(OsStr::new(VISIBLE_GPUS)) {
        // It has no others, so they are numbered from 0.
        inside.set(VISIBLE_GPUS, Vec::from_iter((0..gpus(env).len()).map(|index| index.to_string())).join(","));
    }
    let is_kept = |name: &&OsStr| values.contains_key(OsStr::new(&format!("{}{}", shell::KEPT_PREFIX, name.display())));
    let inside = shell::guarded_from_bashrc(&inside, inside.iter().map(|(name, _)| name).filter(is_kept));
    let mut script = Vec::new();
    for (name, value) in inside.iter().filter(|(name, _)| is_shell_name(name.as_bytes())) {
        let pieces: Vec<&[u8]> = value.as_bytes().split(|&byte| byte == b'\'').collect();
        script.extend([b"command export ", name.as_bytes(), b"='", &pieces.join(&br"'\''"[..]), b"'\n"].concat());
    }
    script
}

pub fn gpus(env: &Environment) -> Vec<&str> {
    let assigned = env.get(ASSIGNED_GPUS).and_then(OsStr::to_str).unwrap_or_default();
    assigned.split(',').filter(|gpu| !gpu.is_empty()).collect()
}

fn is_shell_name(name: &[u8]) -> bool {
    name.first().is_some_and(|first| !first.is_ascii_digit())
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
}

/// podman would ask which registry is meant, where docker, and so SkyPilot, means Docker Hub.
pub fn with_registry(image: &str) -> String {
    let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
    if image.split_once('/').is_some_and(|(first, _)| is_host(first)) {
        image.into()
    } else {
        format!("docker.io/{image}")
    }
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
            has_terminal: false,
            kill_mode: Default::default(),
            leftovers: Default::default(),
            grace: Default::default(),
        }
    }

    fn line(engine: ContainerEngine, gpus: &[&str], binds: &[Bind]) -> String {
        let (directory, control) = (Path::new("/tmp"), Path::new("/w"));
        let limits = Vec::new();
        let setting =
            Setting { engine, name: "n", directory, control, binds, gpus, keeps_cgroup: false, memory: 1, limits };
        creation(&plan(), &setting).join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn each_engine_is_given_only_the_jobs_gpus() {
        assert!(line(ContainerEngine::Docker, &["1", "3"], &[]).contains(r#" --gpus="device=1,3" "#));
        let podman = line(ContainerEngine::Podman, &["1", "3"], &[]);
        assert!(podman.contains("=void --device=nvidia.com/gpu=1 --device=nvidia.com/gpu=3 "), "{podman}");
        let none = line(ContainerEngine::Docker, &[], &[]);
        assert!(none.contains("NVIDIA_VISIBLE_DEVICES=void") && !none.contains("--gpus"), "{none}");
    }

    #[test]
    fn a_path_adds_no_option_and_hides_no_part_of_the_image() {
        let bind = Bind { source: "/a,ro=\"b".into(), destination: "/home/me/x".into(), read_only: true };
        let line = line(ContainerEngine::Podman, &[], &[bind]);
        assert!(line.contains(r#"type=bind,"source=/a,ro=""b",target=/root/x,readonly"#), "{line}");
        assert!(line.contains("source=/tmp,target=/root/sky_workdir") && !line.contains("target=/tmp"), "{line}");
    }

    #[test]
    fn a_short_name_is_docker_hubs() {
        for (image, full) in
            [("ubuntu:22.04", "docker.io/ubuntu:22.04"), ("a/b", "docker.io/a/b"), ("h:5000/b", "h:5000/b")]
        {
            assert_eq!(with_registry(image), full);
        }
    }
}
