//! What other users see of a job. A sweep's values are variables, and an element's directory and reasons can quote them.

use super::ids::JobRef;
use super::job::Job;
use super::summary::Summary;

impl Job {
    pub(crate) fn hide_values(&mut self) {
        if self.members.is_some() {
            hide_elements_reason(&mut self.reason);
        }
        if !std::mem::take(&mut self.values).is_empty() {
            self.cwd = Default::default();
            self.reason = None;
            for attempt in &mut self.attempts {
                attempt.reason = None;
            }
        }
    }
}

impl Summary {
    pub(crate) fn hide_values(&mut self) {
        if self.members.is_some() {
            hide_elements_reason(&mut self.reason);
        }
        if !std::mem::take(&mut self.values).is_empty() {
            self.reason = None;
        }
    }
}

/// An array's reason may end with that of one element, as in `element 7.2: ...`. A pipeline's tasks have no values.
fn hide_elements_reason(reason: &mut Option<String>) {
    let Some(reason) = reason.as_mut().filter(|reason| !reason.starts_with("task ")) else { return };
    let names_element = |&end: &usize| {
        let word = reason[..end].rsplit(' ').next();
        word.and_then(|word| word.parse::<JobRef>().ok()).is_some_and(|job| job.member.is_some())
    };
    if let Some(end) = reason.match_indices(": ").map(|(at, _)| at).find(names_element) {
        reason.truncate(end);
    }
}
