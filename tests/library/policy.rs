//! An embedded admin policy. Anything but a clear yes is a no.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use headlet::{
    AutostopChange, Error, Hook, JobSpec, JobState, Listing, LogQuery, Operation, OperationName, Prune, ServiceSpec,
    Settings,
};

use crate::fixture::{Embedded, in_time};

fn on_launch(
    review: impl Fn(&mut JobSpec) -> Result<(), String> + Send + Sync + 'static,
) -> impl Fn(&mut Operation) -> Result<(), String> + Send + Sync + 'static {
    move |operation| if let Operation::Launch { job, .. } = operation { review(job) } else { Ok(()) }
}

async fn refusal(agent: &Embedded) -> String {
    let answer = in_time(agent.submit(JobSpec::shell("true"))).await;
    assert!(agent.list(Listing::default()).await.unwrap().jobs.is_empty());
    match answer {
        Err(Error::Rejected { operation: OperationName::JobsLaunch, message }) => message,
        other => panic!("not rejected: {other:?}"),
    }
}

#[tokio::test]
async fn a_policy_amends_a_job() {
    let policy = on_launch(|job| {
        job.tasks[0].env.set("TEAM", "vision");
        Ok(())
    });
    let agent = Embedded::with(|builder| builder.policy(policy));
    assert_eq!(in_time(agent.output_of(JobSpec::shell("echo $TEAM"))).await, b"vision\n");
}

#[tokio::test]
async fn a_policy_sees_hooks_and_a_cancels_grace() {
    let policy = |operation: &mut Operation| {
        match operation {
            Operation::Autostop { hooks: Some(hooks), .. } => hooks.retain(|hook| hook.run != "forbidden"),
            Operation::Cancel { grace, .. } => *grace = Some(Duration::ZERO),
            _ => {}
        }
        Ok(())
    };
    let agent = Embedded::with(|builder| builder.policy(policy));
    agent.set_autostop(AutostopChange::Off, Some(vec![Hook::new("forbidden"), Hook::new("true")])).await.unwrap();
    assert_eq!(agent.info().await.unwrap().autostop.hooks, [Hook::new("true")]);

    let id = agent.submit(JobSpec::shell("trap '' TERM; echo deaf; sleep 100")).await.unwrap().id;
    in_time(agent.log(id, LogQuery::following()).next()).await.unwrap().unwrap();
    let ended = in_time(agent.cancel_many([id], Some(Duration::from_secs(100)))).await.unwrap();
    assert_eq!((ended[0].state, ended[0].signal), (JobState::Cancelled, Some(9)));
}

#[tokio::test]
async fn a_policy_rejects_with_its_own_message() {
    let agent = Embedded::with(|builder| builder.policy(on_launch(|_| Err("not today".into()))));
    assert_eq!(refusal(&agent).await, "not today");
}

#[tokio::test]
async fn a_policy_that_panics_refuses() {
    let agent = Embedded::with(|builder| builder.policy(on_launch(|_| panic!("on purpose"))));
    assert!(refusal(&agent).await.contains("panicked"));
}

#[tokio::test]
async fn a_policy_that_hangs_refuses_and_does_not_hold_up_shutdown() {
    let (hold, held) = mpsc::channel::<()>();
    let held = Mutex::new(held);
    let policy = on_launch(move |_| held.lock().unwrap().recv().map_err(|error| error.to_string()));
    let mut settings = Settings::default();
    settings.policy_timeout = Some(Duration::from_millis(100));
    let agent = Embedded::with(|builder| builder.settings(settings).policy(policy));
    // Dropped before the agent, so that a failure here ends the test.
    let _hold = hold;
    assert!(refusal(&agent).await.contains("did not answer"));
    in_time(agent.shutdown()).await.unwrap();
}

/// Takes a pool up and down, cancels a request and prunes. Returns the answers that the policy may change.
async fn use_a_pool_then_cancel_and_prune(agent: &Embedded) -> [Option<Error>; 2] {
    in_time(agent.serve("pool", ServiceSpec::pool(JobSpec::shell("").each_task(|task| task.run = None))))
        .await
        .unwrap();
    assert_eq!(in_time(agent.output_of(JobSpec::shell("echo hello").pool("pool"))).await, b"hello\n");
    in_time(agent.take_down("pool", false)).await.unwrap();
    let cancelled = agent.cancel_request("7".parse().unwrap()).await;
    let cancelled = cancelled.err().filter(|error| !matches!(error, Error::UnknownRequest { .. }));
    agent.preempted().await.unwrap();
    [cancelled, agent.prune(Prune::all()).await.err()]
}

#[tokio::test]
async fn a_policy_sees_every_change_and_decides_those_that_users_ask_for() {
    let (note, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let policy = move |operation: &mut Operation| {
        let _ = note.send(operation.name().as_str());
        match operation {
            Operation::Launch { .. } | Operation::TakeDown { .. } => Ok(()),
            _ => Err("no".into()),
        }
    };
    let agent = Embedded::with(|builder| builder.policy(policy));
    for refusal in use_a_pool_then_cancel_and_prune(&agent).await {
        assert!(matches!(refusal, Some(Error::Rejected { .. })), "{refusal:?}");
    }
    let mut unseen = vec!["serve.replica", "jobs.host", "requests.cancel", "autostop.preempted", "jobs.prune"];
    while !unseen.is_empty() {
        let name = in_time(seen.recv()).await.unwrap();
        unseen.retain(|&other| other != name);
    }
}
