//! Runs an agent inside this program: submits a job, follows its log, and waits for its end.

use std::io::Write;

use headlet::{Agent, JobSpec, LogPart, LogQuery};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    headlet::init();
    let home = tempfile::tempdir()?;
    let agent = Agent::builder().home(home.path()).start()?;
    headlet::block_on(async {
        let id = agent.submit(JobSpec::shell("for step in 1 2 3; do echo step $step; sleep 0.2; done")).await?.id;
        println!("submitted job {id}");

        let mut log = agent.log(id, LogQuery::following());
        while let Some(part) = log.next().await {
            if let LogPart::Bytes { data, .. } = part? {
                std::io::stdout().write_all(&data)?;
            }
        }

        println!("job {id} {}", agent.wait(id).await?.state);
        Ok(agent.shutdown().await?)
    })
}
