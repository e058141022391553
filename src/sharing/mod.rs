//! Who is calling. A personal agent asks only whether it is its own user, and a shared one which user it is.
//!
//! What each may then do is for the mutations to say, and for the handle where it is only read.

mod calls;
mod tokens;

use std::os::fd::AsFd;
use std::sync::Arc;

use tokio::net::UnixStream;
use tokio::sync::OwnedSemaphorePermit;

pub use self::calls::CallPlace;
use self::calls::CallRoom;
use self::tokens::Tokens;
use crate::actors::allowance::Allowance;
use crate::model::error::{Doing, Error, Result};
use crate::model::operation::{Channel, Origin};
use crate::model::user::{Account, Asker, allowed};
use crate::process::users::DIRECTORY;
use crate::process::{sockets, sys, users};
use crate::store::home::{self, Home};
use crate::wire::net::PortAccess;

/// How many of a user's connections beyond their bound are kept for a moment, to be told so.
const TOLD_OF_REFUSAL: usize = 256;

/// Clones share their counts.
#[derive(Clone, Default)]
pub struct Callers(Option<Arc<Users>>);

struct Users {
    admin_group: Option<u32>,
    tokens: Tokens,
    connections: Allowance,
    refusals: Allowance,
    calls: CallRoom,
}

/// A connection to the agent's socket that is to be answered.
pub struct Visitor {
    pub origin: Result<Origin>,
    pub place: Option<OwnedSemaphorePermit>,
}

impl Callers {
    pub fn of_a_shared_agent(home: &Home, admin_group: Option<&str>, most_connections: usize) -> Result<Self> {
        let find = |group: &str| {
            let name = group.to_owned();
            DIRECTORY.call(move || users::group_id(&name)).doing("find admin_group")?.ok_or_else(|| {
                Error::invalid(format_args!("admin_group: there is no group {group:?}; make it with `groupadd`"))
            })
        };
        Ok(Self(Some(Arc::new(Users {
            admin_group: admin_group.map(find).transpose()?,
            tokens: Tokens::in_folder(home.path().join("tokens")),
            connections: Allowance::part_of(most_connections),
            refusals: Allowance::part_of(TOLD_OF_REFUSAL),
            calls: CallRoom::default(),
        }))))
    }

    /// `None` if it is to be hung up on.
    pub async fn on_socket(&self, socket: &UnixStream) -> Option<Visitor> {
        let peer = socket.peer_cred().ok()?;
        let uid = peer.uid();
        let Some(shared) = &self.0 else {
            let origin = Ok(Origin { uid: Some(uid), ..Channel::Socket.into() });
            return home::may_connect(uid).then_some(Visitor { origin, place: None });
        };
        let place = match shared.connections.take(Some(uid), "connections") {
            Ok(place) => place,
            Err(full) => {
                return Some(Visitor { origin: Err(full), place: shared.refusals.take(Some(uid), "refusals").ok()? });
            }
        };
        let origin = async {
            let groups = sys::peer_groups(socket.as_fd()).doing("find your groups")?;
            let account = look_up(move || users::account_with(uid, peer.gid(), groups)).await?;
            // A user who runs containers has thousands of such ids, and each would get a share.
            let unlisted = || Error::Forbidden {
                problem: format!(
                    "the machine lists no user with the id {uid}; call as a user that `getent passwd` finds"
                ),
            };
            Ok(shared.origin(account.ok_or_else(|| unless_short(unlisted()))?, Channel::Socket))
        };
        Some(Visitor { origin: origin.await, place })
    }

    /// For one request on a TCP port. On a shared agent, the port's own token stands for root.
    pub async fn with_token(&self, shown: Option<Vec<u8>>, access: &PortAccess, channel: Channel) -> Result<Origin> {
        let shown = shown.ok_or(Error::Unauthenticated)?;
        let is_ports_own = access.token.matches(&shown);
        let Some(shared) = &self.0 else {
            is_ports_own.then(|| access.admitted.get_or_init(|| None)).ok_or(Error::Unauthenticated)?;
            return Ok(channel.into());
        };
        let known = Arc::clone(shared);
        let find = move || if is_ports_own { users::account_of(0) } else { known.tokens.holder(&shown, channel) };
        let account = look_up(find).await?.ok_or_else(|| unless_short(Error::Unauthenticated))?;
        let (uid, name) = (account.uid, account.name.clone());
        let bar = look_up(move || users::bar_on(uid, &name)).await?.doing("tell who you are")?;
        allowed(bar.is_none(), || {
            format!("the account {} is locked or expired, and so is its token; ask an admin", account.name)
        })?;
        if access.admitted.get().is_none() {
            let _ = access.admitted.set(shared.connections.take(Some(account.uid), "connections")?);
        }
        Ok(shared.origin(account, channel))
    }

    /// `None` on a personal agent, which does not count calls.
    pub fn place_for_call(&self, origin: &Origin) -> Result<Option<CallPlace>> {
        self.0.as_ref().zip(origin.uid).map(|(shared, uid)| shared.calls.enter(uid)).transpose()
    }

    /// The token that stands for this user on that port. `renew` first revokes those for both.
    pub async fn token_of(&self, asker: Option<&Asker>, channel: Channel, renew: bool) -> Result<String> {
        let (shared, asker) = self.0.clone().zip(asker).ok_or_else(|| {
            Error::invalid(
                "only a shared agent has a token for each user; this one's is the file `token` in its state directory",
            )
        })?;
        let uid = asker.account.uid;
        look_up(move || shared.tokens.of(uid, channel, renew)).await?
    }
}

/// Users may be listed on a server, which can hang.
async fn look_up<T: Send + 'static>(find: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    DIRECTORY.blocking(find).await.doing("tell who you are")
}

/// A look-up that cannot open its files finds no one, and the caller should then ask again.
fn unless_short(refusal: Error) -> Error {
    let problem = "the agent has too few descriptors left to tell who you are".into();
    if sockets::is_short_of_descriptors() { Error::Unavailable { problem } } else { refusal }
}

impl Users {
    fn origin(&self, account: Account, channel: Channel) -> Origin {
        let is_admin = account.uid == 0
            || self.admin_group.is_some_and(|group| account.gid == group || account.groups.contains(&group));
        Origin { uid: Some(account.uid), asker: Some(Arc::new(Asker { account, is_admin })), channel }
    }
}
