//! Telling a user who is refused for want of room what takes it.

use crate::model::error::Error;
use crate::model::request::RequestFailure;
use crate::process::patience::Patience;
use crate::store::home::Home;
use crate::store::room::{DISK_IS_FULL, takers};

const COUNT: Patience = Patience::seconds(3, "the count of the state directory's files");

pub async fn explained(mut error: Error, home: &Home) -> Error {
    let (Error::System { cause: text, .. } | Error::Request { failure: RequestFailure::Failed(text), .. }) = &mut error
    else {
        return error;
    };
    // A worker's failure arrives as text. What a shared agent's workers copy goes to their users' homes.
    let says = |code| text.contains(&std::io::Error::from_raw_os_error(code).to_string());
    if text.contains(DISK_IS_FULL) || (!home.is_shared() && (says(libc::ENOSPC) || says(libc::EDQUOT))) {
        let home = home.clone();
        if let Ok(Some(takers)) = COUNT.blocking(move || takers::describe(&home)).await {
            *text = format!("{text}; {takers}");
        }
    }
    error
}
