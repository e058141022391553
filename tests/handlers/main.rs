//! Named requests. This program is its own worker, so it needs a `main` of its own.
//!
//! Each case runs twice: through the embedded handle, and through a client on the socket.

mod cases;
mod host;
mod worker;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Duration;

use host::Route;

const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> ExitCode {
    headlet::init_with(worker::handlers());
    let (flags, filters): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word.starts_with('-'));
    let has_flag = |name| flags.iter().any(|flag| flag == name);
    let (mut passed, mut failed) = (0, 0);
    for (name, case) in cases::ALL {
        for (route_name, route) in [("embedded", Route::Embedded), ("client", Route::Client)] {
            let name = format!("{route_name}::{name}");
            if has_flag("--ignored") || !(filters.is_empty() || filters.iter().any(|filter| name.contains(filter))) {
                continue;
            }
            if has_flag("--list") {
                println!("{name}: test");
                continue;
            }
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let run = async { tokio::time::timeout(PATIENCE, case(route)).await.expect("it did not end in time") };
            let has_passed = catch_unwind(AssertUnwindSafe(|| runtime.block_on(run))).is_ok();
            println!("test {name} ... {}", if has_passed { "ok" } else { "FAILED" });
            *(if has_passed { &mut passed } else { &mut failed }) += 1;
        }
    }
    if !has_flag("--list") {
        println!("\n{passed} passed, {failed} failed");
    }
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
