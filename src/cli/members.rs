//! Going through a job's members a page at a time, since there may be a million.

use super::session::Session;
use crate::model::error::Result;
use crate::{Client, Job, MemberRange};

/// The first members of the range. There are none only if it has none.
pub async fn first_page(client: &Client, range: MemberRange) -> Result<Vec<Job>> {
    let mut members = client.list(range.listing()).await?.jobs;
    members.retain(|job| range.contains(job.member));
    Ok(members)
}

/// The first members of `rest`, which then is what follows them.
pub async fn next_page(session: &Session, rest: &mut Option<MemberRange>) -> Result<Option<Vec<Job>>> {
    let Some(range) = *rest else { return Ok(None) };
    let members = session.call(async |client| first_page(&client, range).await).await?;
    *rest = members.last().and_then(|last| range.after(last.member));
    Ok(Some(members))
}

/// Shows `ended` each member once it is final, in order. `rest` keeps the place, should the agent be restarted.
pub async fn wait_for(client: &Client, rest: &mut Option<MemberRange>, mut ended: impl FnMut(Job)) -> Result<()> {
    while let Some(range) = *rest {
        let mut members = first_page(client, range).await?;
        // They start in order, so few are left once the last has ended.
        if let Some(last) = members.iter().rfind(|job| !job.state.is_final()) {
            client.wait(last.reference()).await?;
            members = first_page(client, range).await?;
        }
        rest.take_if(|_| members.is_empty());
        for member in members {
            let member = if member.state.is_final() { member } else { client.wait(member.reference()).await? };
            *rest = range.after(member.member);
            ended(member);
        }
    }
    Ok(())
}
