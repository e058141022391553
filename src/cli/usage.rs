//! `headlet usage`.

use std::time::Duration;

use super::output::{self, CommandResult};
use super::session::Session;
use super::table::TextTable;
use crate::model::time::parse_duration;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  headlet usage --since 7d")]
pub struct Args {
    /// Only the time since this long ago [default: all time]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Only this user's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(session: &Session, Args { since, user, json }: Args) -> CommandResult {
    let mut totals = session.call(async |client| client.usage(since).await).await?;
    totals.retain(|total| user.is_none() || total.user == user);
    if json {
        return output::json(&totals);
    }
    let hours = |time: Duration| format!("{:.2}", time.as_secs_f64() / 3600.0);
    let mut table = TextTable::new(["USER", "NAME", "JOBS", "CPU_HOURS", "GPU_HOURS"]);
    for of_user in totals.chunk_by(|one, next| one.user == next.user) {
        let user = of_user[0].user.as_deref().unwrap_or("-");
        for total in of_user {
            let name = total.name.as_deref().unwrap_or("-");
            table.row([&user, &name, &total.jobs, &hours(total.cpu_time), &hours(total.gpu_time)]);
        }
        if of_user.len() > 1 {
            let jobs: u64 = of_user.iter().map(|total| total.jobs).sum();
            let cpu_hours = hours(of_user.iter().map(|total| total.cpu_time).sum());
            let gpu_hours = hours(of_user.iter().map(|total| total.gpu_time).sum());
            table.row([&user, &"(all)", &jobs, &cpu_hours, &gpu_hours]);
        }
    }
    table.print().map(|_| 0)
}
