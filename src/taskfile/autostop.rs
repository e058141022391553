//! `resources.autostop` and `config.hooks`, which concern the machine rather than the task.

use super::node::{Parsed, YamlNode};
use super::reader::TaskReader;
use crate::model::autostop::{AutostopChange, AutostopRule, Hook};
use crate::model::limits;
use crate::model::text::nearest;

const HOOK_BYTES: usize = 16 * 1024;

impl TaskReader<'_> {
    pub fn autostop(&mut self, node: &YamlNode) -> Parsed<()> {
        self.spec.autostop = Some(match node.boolean() {
            Ok(false) => AutostopChange::Off,
            Ok(true) => AutostopChange::Set(AutostopRule::default()),
            Err(_) if node.is_map() => AutostopChange::Set(self.rule(node)?),
            Err(_) => AutostopChange::Set(AutostopRule::after(node.duration("m")?)),
        });
        Ok(())
    }

    fn rule(&mut self, map: &YamlNode) -> Parsed<AutostopRule> {
        map.only(&["idle_minutes", "down", "wait_for", "hook", "hook_timeout"])?;
        let mut rule = AutostopRule::default();
        if let Some(idle) = map.get("idle_minutes") {
            rule.idle = idle.duration("m")?;
        }
        rule.down = map.get("down").map_or(Ok(false), YamlNode::boolean)?;
        if let Some(node) = map.get("wait_for") {
            let spelt = node.text()?.to_ascii_lowercase().replace('_', "-");
            rule.wait_for = spelt.parse().map_err(|_| node.expected("jobs_and_ssh, jobs or none"))?;
        }
        if let Some(run) = map.get("hook") {
            self.add_hook(run, Hook { events: vec![rule.event()], ..hook(run, map.get("hook_timeout"))? })?;
        }
        Ok(rule)
    }

    pub fn config(&mut self, config: &YamlNode) -> Parsed<()> {
        for entry in config.entries()?.iter().filter(|entry| entry.key != "hooks") {
            if nearest(&entry.key, ["hooks"]).is_some() {
                return Err(entry.unknown(&["hooks"]));
            }
            self.ignored.insert(format!("config.{}", entry.key));
        }
        for entry in config.get("hooks").map_or(&[][..], YamlNode::items) {
            entry.only(&["run", "events", "timeout"])?;
            let mut hook = hook(entry.get("run").ok_or_else(|| entry.expected("a `run`"))?, entry.get("timeout"))?;
            if let Some(events) = entry.get("events").filter(|events| !events.is_empty()) {
                hook.events = events.items().iter().map(|event| event.parse(event.text()?)).collect::<Parsed<_>>()?;
            }
            self.add_hook(entry, hook)?;
        }
        Ok(())
    }

    /// Tasks of one pipeline often repeat a hook, which should still run once.
    fn add_hook(&mut self, at: &YamlNode, hook: Hook) -> Parsed<()> {
        if !self.spec.hooks.contains(&hook) {
            self.spec.hooks.push(hook);
        }
        if self.spec.hooks.len() > limits::HOOKS {
            return Err(at.problem(format_args!("there are over {} hooks; join some of them", limits::HOOKS)));
        }
        Ok(())
    }
}

fn hook(run: &YamlNode, timeout: Option<&YamlNode>) -> Parsed<Hook> {
    let mut hook = Hook::new(run.text()?);
    if hook.run.len() > HOOK_BYTES {
        return Err(run.problem("a hook is over 16 KiB; put it in a file and run that"));
    }
    if let Some(node) = timeout {
        hook.timeout =
            Some(node.duration("s")?).filter(|time| !time.is_zero()).ok_or_else(|| node.expected("1 or more"))?;
    }
    Ok(hook)
}
