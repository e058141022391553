//! The flags with which an admin means other users' jobs.

use crate::Whose;

#[derive(clap::Args)]
#[group(id = "whose", multiple = false, conflicts_with = "ids")]
pub struct WhoseArgs {
    /// For admins: all of this user's jobs, in place of your own
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// For admins: all users' jobs
    #[arg(long)]
    everyone: bool,
}

impl From<WhoseArgs> for Whose {
    fn from(WhoseArgs { user, everyone }: WhoseArgs) -> Self {
        user.map_or(if everyone { Self::Everyone } else { Self::Own }, Self::User)
    }
}
