//! Keeping up with the accounts of those who have unfinished jobs. A start only reads what was last found.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};
use futures::FutureExt;

use super::{Acknowledgement, Supervisor};
use crate::model::bar::Bar;
use crate::model::plan::Row;
use crate::model::table::Table;
use crate::model::time::Now;
use crate::model::user::UserKey;
use crate::process::users::{self, DIRECTORY};
use crate::store::logs::Changes;

/// A directory server announces no change, and nor does a date that passes.
const LOOK_EVERY: Duration = Duration::from_secs(10);
/// After a user's last job, so that their next need not wait for a look.
const KEPT_FOR: Duration = Duration::from_secs(3600);
const LOCAL_LISTS: [&str; 2] = ["/etc/passwd", "/etc/shadow"];
/// For one user. A look-up that hangs keeps its thread.
const MOST_LOOKS_AT_ONCE: usize = 4;

#[derive(Default)]
pub struct Accounts {
    known: BTreeMap<UserKey, Known>,
    changes: Changes,
    is_watching: bool,
    looks: u64,
}

struct Known {
    /// The uid and the name. Each look-up under way shares it.
    who: Arc<(u32, String)>,
    /// The number of the latest look that was answered.
    answered: u64,
    /// When they were last seen to have a job.
    busy_at: Duration,
}

impl Accounts {
    /// Returns the job's user if they are new here. Their jobs then wait for a first look.
    pub fn meet(&mut self, Row { job, plan, .. }: &Row, table: &mut Table, now: Now) -> Option<UserKey> {
        let user = plan.as_ref()?.owner?;
        if let Some(known) = self.known.get_mut(&user) {
            known.busy_at = now.uptime;
            return None;
        }
        let who = job.uid.filter(|&uid| uid != 0).zip(job.user.clone())?;
        self.known.insert(user, Known { who: who.into(), answered: self.looks, busy_at: now.uptime });
        table.set_bar(user, Some(Bar::Unchecked), now);
        Some(user)
    }
}

impl Supervisor {
    /// For a job that is in the table, and has had no chance to start.
    pub(super) fn check_account(&mut self, user: UserKey, ctx: &mut Context<Self>) {
        if self.accounts.is_watching { self.look_at(user, ctx) } else { self.watch_accounts(ctx) }
    }

    /// Looks at each account now, and again when it may have changed, for as long as any is kept.
    pub(super) fn watch_accounts(&mut self, ctx: &mut Context<Self>) {
        let now = self.now().uptime;
        self.accounts.known.retain(|&user, known| {
            if self.table.has_jobs_of(user) {
                known.busy_at = now;
            }
            now < known.busy_at + KEPT_FOR
        });
        self.accounts.is_watching = !self.accounts.known.is_empty();
        if !self.accounts.is_watching {
            return;
        }
        // Anew each time, since `usermod` puts a new file in the old one's place.
        let lists = LOCAL_LISTS.map(|list| self.accounts.changes.subscribe(Path::new(list)));
        let watched = lists.into_iter().filter(|list| list.is_watching());
        let changes = watched.map(|mut list| async move { list.changed().await }.boxed_local());
        let due = futures::future::select_all(changes.chain([tokio::time::sleep(LOOK_EVERY).boxed_local()])).map(drop);
        ctx.spawn(due.into_actor(self).map(|(), supervisor, ctx| supervisor.watch_accounts(ctx)));
        for user in Vec::from_iter(self.accounts.known.keys().copied()) {
            self.look_at(user, ctx);
        }
    }

    fn look_at(&mut self, user: UserKey, ctx: &mut Context<Self>) {
        let known = self.accounts.known.get(&user).filter(|known| Arc::strong_count(&known.who) <= MOST_LOOKS_AT_ONCE);
        let Some(who) = known.map(|known| Arc::clone(&known.who)) else { return };
        self.accounts.looks += 1;
        let look = self.accounts.looks;
        let found = DIRECTORY.blocking(move || users::bar_on(who.0, &who.1));
        ctx.spawn(found.into_actor(self).map(move |found, supervisor, ctx| {
            let Some(known) = supervisor.accounts.known.get_mut(&user).filter(|known| known.answered < look) else {
                return;
            };
            let bar = match found.flatten() {
                Ok(bar) => bar,
                Err(error) => return tracing::warn!(user = known.who.1, %error, "an account is taken to be as it was"),
            };
            known.answered = look;
            if supervisor.table.set_bar(user, bar, supervisor.now()) {
                // Waiting jobs' reasons change even if no row does.
                supervisor.outbox.acknowledgements.push(Acknowledgement::unwanted());
                supervisor.step(ctx);
            }
        }));
    }
}
