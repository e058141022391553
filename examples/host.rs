//! A host program with its own handlers, periodic event and admin policy.

use std::sync::OnceLock;
use std::time::Duration;

use headlet::{Agent, Event, Handlers, JobSpec, Lane, Operation};

/// Stands for something costly, which each worker loads once.
static STOP_WORDS: OnceLock<Vec<&str>> = OnceLock::new();

fn count_keywords(text: String) -> Result<usize, &'static str> {
    let stop_words = STOP_WORDS.get().ok_or("the stop words are not loaded")?;
    match text.split_whitespace().filter(|word| !stop_words.contains(word)).count() {
        0 => Err("the text has no keywords"),
        count => Ok(count),
    }
}

fn require_names(operation: &mut Operation) -> Result<(), String> {
    match operation {
        Operation::Launch { job, .. } if job.name.is_none() => Err("every job needs a name".into()),
        _ => Ok(()),
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let load_stop_words = || _ = STOP_WORDS.set(vec!["a", "of", "the"]);
    headlet::init_with(Handlers::new().initializer(Lane::Short, load_stop_words).handler(
        "keywords",
        Lane::Short,
        count_keywords,
    ));

    let report = Event::every(Duration::from_millis(400), "report", async |agent| {
        agent.info().await.map(|info| println!("event: {} running", info.load.running))
    });
    let home = tempfile::tempdir()?;
    let agent = Agent::builder().home(home.path()).event(report).policy(require_names).start()?;

    headlet::block_on(async {
        for text in ["the head of a cluster", "of the"] {
            let ticket = agent.request::<usize>("keywords", &text).await?;
            match ticket.await {
                Ok(count) => println!("{text:?} has {count} keywords"),
                Err(error) => println!("{text:?}: {error}"),
            }
        }

        let nap = JobSpec::shell("sleep 1");
        if let Err(refusal) = agent.submit(nap.clone()).await {
            println!("{refusal}");
        }
        let id = agent.submit(nap.name("nap")).await?.id;
        println!("job {id} {}", agent.wait(id).await?.state);
        Ok(agent.shutdown().await?)
    })
}
