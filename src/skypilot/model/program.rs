//! Recognising the Python program that SkyPilot generates for a job.
//!
//! A few of its lines hold the job's own values. Each of those must parse whole, and its value is
//! blanked. The hash of all that remains is the program's *shape*, and only a listed shape runs
//! natively. So any change to the program, however harmless, sends it to Ray.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use super::literal;
use crate::model::text::shell_word;
use crate::model::units::Amount;

/// Each line is a shape, and a release that generates it.
const SHAPES: &str = include_str!("shapes.txt");
/// Stands for a value. No Python program holds one.
const BLANK: &str = "\0";
/// What comes before and after the job's id, wherever it appears.
const AROUND_THE_ID: [(&str, &str); 7] = [
    ("__sky__", "__"),
    ("set_status(", ","),
    ("set_job_started(", ")"),
    ("set_exit_codes(", ","),
    ("mJob ", " failed"),
    ("mJob ", "\\'s"),
    ("JOB_ID'] = ", ""),
];
const BEFORE_VARIABLES: &str = "= len(job_ip_rank_list)\n\n";
const BEFORE_SCRIPT: &str = "unset RAY_RAYLET_PID; ";
/// How the flush of buckets begins, in newer releases and in older ones.
const AFTER_SCRIPT: [&str; 2] = ["\n__skypilot_user_exit_code=$?\n", "\n# Only waits if cached mount"];
const PRELUDE_INDENT: &str = "            ";

pub type Variables = Vec<(String, String)>;

/// What a job's program would do.
#[derive(Default, PartialEq)]
pub struct Program {
    pub cpus: Amount,
    pub gpus: Amount,
    /// The node's, as SkyPilot knows it.
    pub address: String,
    pub name: Option<String>,
    /// Where the task's own log goes.
    pub log_dir: String,
    pub setup: Option<Setup>,
    /// With the flush of buckets at its end.
    pub script: Option<String>,
    /// Secrets are among them.
    pub variables: Variables,
    /// The lines before each script, with SkyPilot's constants yet to be filled in.
    prelude: String,
}

#[derive(PartialEq)]
pub struct Setup {
    pub command: String,
    pub log: String,
    pub variables: Variables,
}

/// Fails with the reason to leave the job to Ray, which never quotes the program.
pub fn recognise(source: &str, id: i64) -> Result<Program, String> {
    let (shape, program) = read(source, id)?;
    let is_listed = SHAPES.lines().any(|line| line.split(' ').next() == Some(&shape));
    if !is_listed {
        return Err("its program is not one that this headlet knows; `headlet doctor` tells of the release".into());
    }
    Ok(program)
}

/// The program's shape, and what it would do if that is a listed one.
pub fn read(source: &str, id: i64) -> Result<(String, Program), String> {
    if source.contains(BLANK) {
        return Err("its program is not text".into());
    }
    let mut reader = Reader::default();
    for (line, number) in source.trim_end_matches('\n').split('\n').zip(1..) {
        let unexpected = || format!("line {number} of its program is not as expected");
        reader.line(line, id).ok_or_else(|| reader.objection.map_or_else(unexpected, Into::into))?;
    }
    let shape = format!("{:x}", Sha256::digest(&reader.shape));
    Ok((shape, reader.finish(source)))
}

#[derive(Default)]
struct Reader {
    program: Program,
    shape: String,
    /// The kind of GPU that the job asks for.
    accelerator: Option<String>,
    setup: (Option<String>, String, Variables),
    /// Older releases add this to the script as they run it.
    flush: Option<String>,
    /// Why a line was refused, if it is well formed.
    objection: Option<&'static str>,
}

/// Takes a value in, or refuses it.
type TakeValue = fn(&mut Reader, &str) -> Option<()>;

/// The lines that hold a value: how each begins and ends, its indent aside.
const VALUE_LINES: [(&str, &str, TakeValue); 13] = [
    ("pg = ray_util.placement_group(", ", 'STRICT_SPREAD')", Reader::bundles),
    ("setup_cmd = ", "", |reader, value| literal::only_text(value).map(|command| reader.setup.0 = Some(command))),
    ("os.path.expanduser(", "),", |reader, value| literal::only_text(value).map(|log| reader.setup.1 = log)),
    ("env_vars=", ",", |reader, value| literal::dictionary(value).map(|variables| reader.setup.2 = variables)),
    ("num_cpus=", ",", |reader, value| (amount(value.parse().ok()?)? == reader.program.cpus).then_some(())),
    ("cluster_ips_to_node_id = {ip: i for i, ip in enumerate([", "])}", Reader::addresses),
    ("script = ", "", |reader, value| literal::text_or_none(value).map(|script| reader.program.script = script)),
    ("sky_env_vars_dict['SKYPILOT_NUM_GPUS_PER_NODE'] = ", "", Reader::gpu_count),
    ("name_str = '", " != None else 'task,'", Reader::name),
    ("log_path = os.path.expanduser(os.path.join(", ", 'run.log'))", Reader::log_dir),
    ("log_path = os.path.expanduser(os.path.join(", ", f'{rank}-{node_name}.log'))", Reader::log_dir),
    (".options(name=name_str, ", STRATEGY, Reader::options),
    ("rclone_flush_script = ", "", Reader::flush),
];
const STRATEGY: &str = ", scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(\
                        placement_group=pg, placement_group_bundle_index=0)) \\";

impl Reader {
    /// A line that only resembles one with a value stays in the shape as it is.
    fn line(&mut self, line: &str, id: i64) -> Option<()> {
        if self.shape.ends_with(BEFORE_VARIABLES)
            && let Some(entry) = line.strip_prefix("sky_env_vars_dict[")
        {
            let (name, rest) = literal::text(entry)?;
            self.program.variables.push((name, literal::only_text(rest.strip_prefix("] = ")?)?));
            return Some(());
        }
        let code = line.trim_start_matches(' ');
        let blanked = VALUE_LINES.iter().find_map(|(start, end, take)| {
            take(self, code.strip_prefix(start)?.strip_suffix(end)?)?;
            Some([&line[..line.len() - code.len()], start, BLANK, end].concat())
        });
        self.shape += &blanked.unwrap_or_else(|| without_id(line, id));
        self.shape.push('\n');
        self.objection.is_none().then_some(())
    }

    fn object(&mut self, objection: &'static str) -> Option<()> {
        self.objection = Some(objection);
        None
    }

    fn bundles(&mut self, json: &str) -> Option<()> {
        let Ok([mut bundle]) = <[_; 1]>::try_from(serde_json::from_str::<Vec<BTreeMap<String, f64>>>(json).ok()?)
        else {
            return self.object("it has several nodes");
        };
        self.program.cpus = amount(bundle.remove("CPU")?)?;
        let gpus = bundle.remove("GPU");
        let accelerator = bundle.pop_first();
        if !bundle.is_empty() || gpus != accelerator.as_ref().map(|(_, count)| *count) {
            return self.object("it asks for an accelerator that is not a GPU");
        }
        self.program.gpus = amount(gpus.unwrap_or(0.0))?;
        self.accelerator = accelerator.map(|(name, _)| name);
        Some(())
    }

    fn addresses(&mut self, list: &str) -> Option<()> {
        let (first, others) = literal::text(list)?;
        self.program.address = first;
        if others.is_empty() { Some(()) } else { self.object("the cluster has several nodes") }
    }

    fn gpu_count(&mut self, count: &str) -> Option<()> {
        (count == self.program.whole_gpus().to_string()).then_some(())
    }

    /// SkyPilot writes the name twice, the first time with no escapes.
    fn name(&mut self, twice: &str) -> Option<()> {
        let (bare, quoted) = twice.split_once(",' if ")?;
        self.program.name = literal::text_or_none(quoted)?;
        (bare == self.program.name.as_deref().unwrap_or("None") && !bare.contains(['\'', '\\', '\r'])).then_some(())
    }

    fn log_dir(&mut self, folder: &str) -> Option<()> {
        let folder = literal::only_text(folder)?;
        let agrees = self.program.log_dir.is_empty() || self.program.log_dir == folder;
        agrees.then(|| self.program.log_dir = folder)
    }

    /// They must ask for what the bundle holds.
    fn options(&mut self, options: &str) -> Option<()> {
        let options = options.strip_prefix("num_cpus=")?;
        let (cpus, rest) = options.split_once(", resources=").unwrap_or((options, ""));
        let mut agrees =
            amount(cpus.parse().ok()?)? == self.program.cpus && rest.is_empty() == self.accelerator.is_none();
        if let Some(accelerator) = &self.accelerator {
            let (resources, gpus) = rest.split_once(", num_gpus=")?;
            let resources: BTreeMap<String, f64> = serde_json::from_str(resources).ok()?;
            let gpus: f64 = gpus.parse().ok()?;
            agrees &= resources == BTreeMap::from([(accelerator.clone(), gpus)]) && amount(gpus)? == self.program.gpus;
        }
        agrees.then_some(())
    }

    fn flush(&mut self, script: &str) -> Option<()> {
        literal::only_text(script).map(|script| self.flush = Some(script))
    }

    fn finish(self, source: &str) -> Program {
        let (command, log, variables) = self.setup;
        let setup =
            command.map(|command| Setup { command: format!("unset CUDA_VISIBLE_DEVICES; {command}"), log, variables });
        let script = match (self.program.script, self.flush) {
            (Some(script), Some(flush)) => Some(format!("{BEFORE_SCRIPT}{script}{flush}")),
            (script, _) => script,
        };
        Program { setup, script, prelude: prelude(source).unwrap_or_default(), ..self.program }
    }
}

/// Nothing is rounded.
fn amount(number: f64) -> Option<Amount> {
    Amount::from_f64(number).filter(|amount| amount.as_f64() == number)
}

fn without_id(line: &str, id: i64) -> String {
    let mut line = line.to_owned();
    if line.contains(&id.to_string()) {
        for (before, after) in AROUND_THE_ID {
            line = line.replace(&format!("{before}{id}{after}"), &format!("{before}{BLANK}{after}"));
        }
    }
    line
}

/// The program carries the function that writes it.
fn prelude(source: &str) -> Option<String> {
    let (_, function) = source.split_once("\ndef make_task_bash_script(")?;
    let (_, text) = function.split_once(&format!("\n{PRELUDE_INDENT}#!/bin/bash\n"))?;
    let lines = text.split_once("\"\"\"")?.0.lines().map(|line| line.strip_prefix(PRELUDE_INDENT));
    Some(lines.collect::<Option<Vec<_>>>()?.join("\n"))
}

impl Program {
    pub fn whole_gpus(&self) -> u64 {
        self.gpus.millis().div_ceil(1000)
    }

    /// What the user wrote, for display.
    pub fn users_command(&self) -> &str {
        self.script.as_deref().map_or("(setup only)", without_additions)
    }

    /// The lines that come before each script on a node that has these constants.
    pub fn prelude(&self, constants: &BTreeMap<String, String>) -> Result<String, String> {
        let mut pieces = self.prelude.split('{');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (expression, rest) = piece.split_once('}').unwrap_or((piece, ""));
            let name = expression.trim_matches(|letter: char| !letter.is_ascii_uppercase());
            let is_optional = expression.starts_with("getattr(");
            let value = constants.get(name).map(String::as_str).or(is_optional.then_some(""));
            text += value.ok_or_else(|| format!("the node's SkyPilot does not say what {name} is"))?;
            text += rest;
        }
        Ok(text)
    }

    /// The variables of the script, in the order that the program sets them.
    pub fn script_variables(&self, id: i64, address: &str) -> Variables {
        let own = |name: &str, value: &dyn ToString| (format!("SKYPILOT_{name}"), value.to_string());
        let before = [own("NODE_IPS", &address), own("NUM_NODES", &1)];
        let after = [own("NUM_GPUS_PER_NODE", &self.whole_gpus()), own("NODE_RANK", &0), own("INTERNAL_JOB_ID", &id)];
        [&before[..], &self.variables, &after].concat()
    }
}

/// What the user seems to have written, in a program that may not be a known one. It is only for display.
pub fn find_command(source: &str) -> Option<String> {
    let script = source.lines().find_map(|line| literal::only_text(line.strip_prefix("script = ")?))?;
    Some(without_additions(&script).into())
}

fn without_additions(script: &str) -> &str {
    let script = script.strip_prefix(BEFORE_SCRIPT).unwrap_or(script);
    let flush = AFTER_SCRIPT.iter().find_map(|start| script.rfind(start));
    script[..flush.unwrap_or(script.len())].trim()
}

/// The file that `bash -i` is given.
pub fn bash_script(prelude: &str, variables: &Variables, command: &str) -> String {
    let exports: String =
        variables.iter().map(|(name, value)| format!("export {name}={}\n", shell_word(value))).collect();
    // An interactive shell ignores TERM, which suits a script's own `kill 0`. After a cancel, which removes this file,
    // it must not go on to its next command.
    let on_term = r#"trap '[ -e "$0" ] || exit 143' TERM"#;
    // It would also save the script as history, with its secrets.
    format!("{on_term}\n{prelude}\nunset HISTFILE\n{exports}{command}\n")
}

/// A setup's command runs a file of SkyPilot's in a second interactive shell, which would save that as history too. So
/// the file first gets the same precaution, after which no `~/.bashrc` can undo it. Its lines keep their numbers.
pub fn without_history(setup: &str) -> String {
    match setup.split_once("/bin/bash -i ").and_then(|(_, rest)| rest.split_whitespace().next()) {
        Some(file) => format!("sed -i '1s/^/unset HISTFILE; /' {file}; {setup}"),
        None => setup.into(),
    }
}

#[cfg(test)]
#[path = "program_tests.rs"]
mod tests;
