//! A panic never leaves the agent half alive.

use actix::{Actor, Context, Handler, Message, System};
use headlet::internal::actors::watched::{self, PANICKED};

use crate::stand_in::PATIENCE;

struct Fragile;

#[derive(Message)]
#[rtype(result = "()")]
struct Break;

impl Actor for Fragile {
    type Context = Context<Self>;
}

impl Handler<Break> for Fragile {
    type Result = ();

    fn handle(&mut self, _: Break, _: &mut Context<Self>) {
        panic!("broken on purpose");
    }
}

fn exit_code_after(start: impl FnOnce()) -> i32 {
    let system = System::new();
    system.block_on(async {
        start();
        actix::spawn(async {
            tokio::time::sleep(PATIENCE).await;
            System::current().stop();
        });
    });
    system.run_with_code().unwrap()
}

#[test]
fn a_panic_in_a_watched_actor_stops_the_system() {
    assert_eq!(exit_code_after(|| watched::start(Fragile).do_send(Break)), PANICKED);
}

#[test]
fn a_panic_in_a_watched_task_stops_the_system() {
    assert_eq!(exit_code_after(|| watched::spawn("task", async { panic!("broken on purpose") })), PANICKED);
}
