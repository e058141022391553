//! `headlet agent`.

use super::daemon::{self, Daemon, Flags};
use super::output::Outcome;
use crate::error::{Doing, Result};
use crate::home::Home;
use crate::process::sys::SingleThreaded;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet agent --cpus 16 --gpus 0,1,2,3")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    /// Detach, with the flags of the last agent that ran in the foreground
    #[arg(long, hide = true)]
    background: bool,
}

pub fn run(Args { flags, background }: Args) -> Outcome {
    let (home, alone) = (Home::from_env()?, SingleThreaded::check().doing("start the agent")?);
    match background {
        true => daemon::in_background(alone, |ready| serve(&home, &Flags::remembered(&home), ready)),
        false => daemon::in_foreground(alone, || {
            serve(&home, &flags, &|| {
                flags.remember(&home);
                daemon::notify_ready();
            })
        }),
    }
}

fn serve(home: &Home, flags: &Flags, on_ready: &dyn Fn()) -> Result<()> {
    let settings = flags.settings()?;
    super::block_on(async {
        let mut daemon = Daemon::start(home, settings)?;
        on_ready();
        daemon.signalled().await;
        daemon.agent.shutdown().await
    })?
}
