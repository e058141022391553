//! Starting no job while the disk is too full for its log, and noticing when it no longer is.

use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};

use super::{Acknowledgement, Supervisor};
use crate::store::room::DISK_IS_FULL;
use crate::store::room::floor::Need;

const LOOK_EVERY: Duration = Duration::from_secs(1);

impl Supervisor {
    /// The caller lets the table act on it.
    pub(super) fn note_room(&mut self, lacks_room: bool, ctx: &mut Context<Self>) {
        if lacks_room != self.table.lacks_disk() {
            self.table.set_lacks_disk(lacks_room);
            // Waiting jobs' reasons change even if no row does.
            self.outbox.acknowledgements.push(Acknowledgement::unwanted());
            match lacks_room {
                true => tracing::warn!("no job starts, since {DISK_IS_FULL}"),
                false => tracing::info!("the disk has room again"),
            }
        }
        if lacks_room && !std::mem::replace(&mut self.will_look_for_room, true) {
            ctx.run_later(LOOK_EVERY, Self::look_for_room);
        }
    }

    fn look_for_room(&mut self, ctx: &mut Context<Self>) {
        let has_room = self.peers.store.write(|database| Ok(database.has_room_to(Need::Start)));
        ctx.spawn(has_room.into_actor(self).map(|has_room, supervisor, ctx| {
            supervisor.will_look_for_room = false;
            supervisor.note_room(has_room != Ok(true), ctx);
            supervisor.step(ctx);
        }));
    }

    pub(super) fn storage_problem(&self) -> Option<String> {
        let full = || format!("{DISK_IS_FULL}, so no job starts; `headlet doctor` says what takes the room");
        self.storage_problem.clone().or_else(|| self.table.lacks_disk().then(full))
    }
}
