//! Periodic events are independent of each other.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use actix::Addr;
use headlet::EventStatus;
use headlet::internal::actors::ticker::{EventBody, Periodic, Ticker};
use headlet::internal::actors::{Inspect, ask, watched};

use crate::stand_in::{Inbox, in_time, settle};

const OFTEN: Duration = Duration::from_millis(2);

fn often(name: &str, run: EventBody) -> Periodic {
    Periodic { name: name.into(), interval: OFTEN, start: None, run }
}

/// An action that announces each run, and hangs until the sender is dropped.
fn hanging() -> (EventBody, Inbox<()>, mpsc::Sender<()>) {
    let ((began, runs), (hold, held)) = (Inbox::channel(), mpsc::channel());
    let held = Mutex::new(held);
    let action = move || {
        let _ = began.send(());
        let _ = held.lock().unwrap().recv();
        Ok(())
    };
    (Arc::new(action), runs, hold)
}

async fn statuses_once(ticker: &Addr<Ticker>, condition: impl Fn(&[EventStatus]) -> bool) -> Vec<EventStatus> {
    // The wall clock, since a test may have paused the runtime's.
    let began = std::time::Instant::now();
    loop {
        let statuses: Vec<EventStatus> = ask(ticker, Inspect).await.unwrap();
        if condition(&statuses) {
            return statuses;
        }
        assert!(began.elapsed() < crate::stand_in::PATIENCE, "{statuses:?}");
        std::thread::yield_now();
    }
}

#[actix::test]
async fn failing_panicking_and_hanging_events_delay_no_other_and_never_overlap() {
    let (hang, mut hung_runs, hold) = hanging();
    let ticker = watched::start(Ticker::new(vec![
        often("hangs", hang),
        often("fails", Arc::new(|| Err("no luck".into()))),
        often("panics", Arc::new(|| panic!("on purpose"))),
        often("works", Arc::new(|| Ok(()))),
    ]));
    hung_runs.next().await;
    let statuses = statuses_once(&ticker, |all| all[1..].iter().all(|event| event.runs >= 5)).await;
    let errors: Vec<_> = statuses.iter().map(|event| event.last_error.as_deref()).collect();
    assert_eq!(errors, [None, Some("no luck"), Some("it panicked: on purpose"), None]);
    assert!(statuses[0].running && hung_runs.is_quiet().await);
    drop(hold);
    hung_runs.next().await;
}

#[actix::test]
async fn the_start_hook_runs_once_and_before_its_event() {
    let (start, mut starts, hold) = hanging();
    let (run, mut runs, _) = hanging();
    let events = vec![Periodic { start: Some(start), ..often("hooked", run) }, often("clock", Arc::new(|| Ok(())))];
    let ticker = watched::start(Ticker::new(events));
    starts.next().await;
    statuses_once(&ticker, |all| all[1].runs >= 5).await;
    assert!(runs.is_quiet().await);
    drop(hold);
    in_time(statuses_once(&ticker, |all| all[0].runs >= 3)).await;
    assert!(starts.is_quiet().await);
}

#[actix::test]
async fn a_hundred_missed_ticks_run_once() {
    const MINUTE: Duration = Duration::from_secs(60);
    tokio::time::pause();
    let ticker = watched::start(Ticker::new(vec![Periodic { interval: MINUTE, ..often("slow", Arc::new(|| Ok(()))) }]));
    settle().await;
    for (skipped, runs) in [(MINUTE * 100 + MINUTE / 2, 1), (MINUTE, 2)] {
        tokio::time::advance(skipped).await;
        statuses_once(&ticker, |all| all[0].runs >= runs).await;
        tokio::time::advance(Duration::from_secs(1)).await;
        settle().await;
        let status = statuses_once(&ticker, |_| true).await.remove(0);
        assert_eq!((status.runs, status.running), (runs, false));
    }
}
