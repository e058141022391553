//! The handlers, which run in worker processes.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use headlet::{Handlers, Lane};
use nix::sys::signal::{SigSet, Signal, raise};

static INITIALIZED: AtomicU32 = AtomicU32::new(0);

pub fn handlers() -> Handlers {
    Handlers::new()
        .initializer(Lane::Short, || _ = INITIALIZED.fetch_add(1, Ordering::Relaxed))
        .handler("initialized", Lane::Short, |()| Ok::<_, Infallible>(INITIALIZED.load(Ordering::Relaxed)))
        .handler("initialized.long", Lane::Long, |()| Ok::<_, Infallible>(INITIALIZED.load(Ordering::Relaxed)))
        .handler("double", Lane::Short, |number: i32| Ok::<_, Infallible>(2 * number))
        .handler("fail", Lane::Short, |message: String| Err::<(), _>(message))
        .handler("panic", Lane::Short, |message: String| -> Result<(), Infallible> { panic!("{message}") })
        .handler("die", Lane::Short, |()| raise(Signal::SIGUSR1))
        .handler("print", Lane::Short, print)
        .handler("pids", Lane::Short, |()| Ok::<_, Infallible>(pids()))
        .handler("pids.long", Lane::Long, |()| Ok::<_, Infallible>(pids()))
        .handler("allocate", Lane::Short, allocate)
        .handler("hold", Lane::Long, hold)
        .handler("hold.deaf", Lane::Long, |gate| {
            SigSet::from(Signal::SIGTERM).thread_block()?;
            hold(gate)
        })
}

/// The handler's process, and the worker that is its parent.
fn pids() -> [u32; 2] {
    [std::process::id(), std::os::unix::process::parent_id()]
}

fn print(text: String) -> Result<(), Infallible> {
    println!("out: {text}");
    eprintln!("err: {text}");
    Ok(())
}

fn allocate(mebibytes: usize) -> Result<[u32; 2], Infallible> {
    std::hint::black_box(vec![1_u8; mebibytes << 20]).leak();
    Ok(pids())
}

/// Writes its pids to the file, and returns once the file is removed.
fn hold(gate: PathBuf) -> std::io::Result<()> {
    std::fs::write(&gate, serde_json::to_vec(&pids())?)?;
    let began = Instant::now();
    while gate.exists() && began.elapsed() < 2 * crate::PATIENCE {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
