//! Files that a task has copied to a path: no other job sees them there, and the user's own stay as they were.
