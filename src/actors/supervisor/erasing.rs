//! When the store erases the environments of finished jobs. That takes a few syncs, which no job should wait for.

use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};

use super::Supervisor;

const ONCE_QUIET_FOR: Duration = Duration::from_millis(250);
const AT_THE_LATEST: Duration = Duration::from_secs(5);

impl Supervisor {
    /// After a commit that left something to erase.
    pub(super) fn erase_soon(&mut self, ctx: &mut Context<Self>) {
        self.erase_after(ONCE_QUIET_FOR, ctx);
    }

    fn erase_after(&mut self, pause: Duration, ctx: &mut Context<Self>) {
        let now = self.now().uptime;
        let mut latest = now + AT_THE_LATEST;
        if let Some((earlier, timer)) = self.erasing.take() {
            ctx.cancel_future(timer);
            latest = earlier;
        }
        self.erasing = Some((latest, ctx.run_later(pause.min(latest.saturating_sub(now)), Self::erase)));
    }

    fn erase(&mut self, ctx: &mut Context<Self>) {
        self.erasing = None;
        let is_put_off = self.peers.store.write(|database| {
            database.erase_remains();
            Ok(database.has_remains())
        });
        ctx.spawn(is_put_off.into_actor(self).map(|is_put_off, supervisor, ctx| {
            if is_put_off.unwrap_or(false) {
                supervisor.erase_after(AT_THE_LATEST, ctx);
            }
        }));
    }
}
