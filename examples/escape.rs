//! Cancels a job whose children try to get away, and shows that none does.

use std::path::Path;
use std::time::Duration;

use headlet::{Agent, JobSpec, LogPart, LogQuery};

const CHILDREN: usize = 3;
/// Each child prints its pid and its trick, once the trick is played.
const SCRIPT: &str = r#"
setsid sh -c 'echo $$ left the session; exec sleep 60' &
(setsid sh -c 'echo $$ forked twice; exec sleep 60' &)
sh -c 'trap "" TERM; echo $$ ignores TERM; exec sleep 60' &
wait
"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    headlet::init();
    let home = tempfile::tempdir()?;
    let agent = Agent::builder().home(home.path()).start()?;
    headlet::block_on(async {
        let id = agent.submit(JobSpec::shell(SCRIPT).grace(Duration::from_secs(1))).await?.id;
        let (mut log, mut children) = (agent.log(id, LogQuery::following()), String::new());
        while children.matches('\n').count() < CHILDREN {
            if let LogPart::Bytes { data, .. } = log.next().await.ok_or("the job ended early")?? {
                children += std::str::from_utf8(&data)?;
            }
        }
        show(&children);

        println!("cancelling: TERM now, KILL a second later");
        println!("job {id} is {}", agent.cancel(id).await?.state);
        show(&children);
        Ok(agent.shutdown().await?)
    })
}

fn show(children: &str) {
    for (pid, trick) in children.lines().filter_map(|line| line.split_once(' ')) {
        let fate = if Path::new("/proc").join(pid).exists() { "alive" } else { "gone" };
        println!("  pid {pid}, which {trick}, is {fate}");
    }
}
