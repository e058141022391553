//! Work that a task starts on behalf of others, and that must outlive it.
//!
//! Nothing can leave a subreaper's tree, so guests stay in their worker's, and are overlooked.

use std::collections::HashSet;

use super::identity;
use super::tree::Tree;

pub struct Guests {
    mark: Option<String>,
    sessions: HashSet<i32>,
}

impl Guests {
    pub fn marked(mark: Option<String>) -> Self {
        Self { mark, sessions: HashSet::new() }
    }

    pub fn are_expected(&self) -> bool {
        self.mark.is_some()
    }

    pub fn any(&self) -> bool {
        !self.sessions.is_empty()
    }

    /// The calling worker's tree as it is now, without the guests. `own` is the task's sessions.
    pub fn tree_without_them(&mut self, own: &[i32]) -> Tree {
        let tree = Tree::now();
        let Some(mark) = &self.mark else { return tree };
        let sessions = tree.descendants(std::process::id() as i32).into_iter().filter_map(|process| {
            let session = identity::session_of(process.pid).filter(|session| !own.contains(session))?;
            (self.sessions.contains(&session) || identity::is_marked(process.pid, mark)).then_some(session)
        });
        // A session that has emptied is forgotten, since its id may be reused.
        self.sessions = sessions.collect();
        tree.without_sessions(self.sessions.clone())
    }
}
