//! `headlet completions` and `headlet man`, both made from the definition of the commands.

use clap::CommandFactory;

use super::Cli;
use super::output::{self, CommandResult};
use crate::model::error::Doing;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet completions bash > ~/.local/share/bash-completion/completions/headlet")]
pub struct CompletionArgs {
    /// The shell
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet man | man -l -")]
pub struct ManArgs {}

pub fn completions(CompletionArgs { shell }: CompletionArgs) -> CommandResult {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "headlet", &mut script);
    output::write(&script).map(|()| 0)
}

/// One page: the program's, then a section for each command with its help.
pub fn man(_: ManArgs) -> CommandResult {
    let mut page = Vec::new();
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    let top = clap_mangen::Man::new(command.clone());
    let head = top.render_title(&mut page).and_then(|()| top.render_name_section(&mut page));
    head.and_then(|()| top.render_synopsis_section(&mut page)).doing("write the manual")?;
    page.extend(b".SH COMMANDS\n");
    for mut command in leaves(&command) {
        let name = command.get_bin_name().unwrap_or_default().to_owned();
        let help = command.render_long_help().to_string();
        let lines: String =
            help.lines().map(|line| format!("\\&{}\n", line.replace('\\', r"\e").replace('-', r"\-"))).collect();
        page.extend(format!(".SS {name}\n.nf\n{lines}.fi\n").bytes());
    }
    output::write(&page).map(|()| 0)
}

/// The commands that users can run.
fn leaves(parent: &clap::Command) -> Vec<clap::Command> {
    let shown = parent.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help");
    let with_own = |command: &clap::Command| {
        let own = (!command.is_subcommand_required_set()).then(|| command.clone());
        own.into_iter().chain(leaves(command))
    };
    shown.flat_map(with_own).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_commands_help_has_an_example() {
        let mut top = Cli::command();
        top.build();
        let commands = leaves(&top);
        assert!(commands.len() > 30);
        for mut command in commands {
            assert!(command.render_help().to_string().contains("\n  headlet "), "{:?}", command.get_bin_name());
        }
    }
}
