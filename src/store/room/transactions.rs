//! Transactions that keep within the database's room.

use rusqlite::Connection;

use super::{LARGEST_ROW_PAGES, Pages, may_lack_room, reserve};
use crate::store::Database;

impl Database {
    /// Runs `work` in one synced transaction, which may use the spare pages.
    pub(crate) fn transact<T>(&mut self, work: impl Fn(&Connection) -> rusqlite::Result<T>) -> rusqlite::Result<T> {
        self.transact_leaving_spare(false, work)
    }

    /// With `leaves_spare`, it fails unless the disk can make up for the spare pages that it takes.
    pub(crate) fn transact_leaving_spare<T>(
        &mut self,
        leaves_spare: bool,
        work: impl Fn(&Connection) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        let result = self.attempt(leaves_spare, &work);
        if !result.as_ref().is_err_and(may_lack_room) {
            return result;
        }
        // The log's room may never have been held, and it is no use where each write makes a copy, as on ZFS.
        let is_stuck = self.checkpoint().is_err_and(|error| may_lack_room(&error)) || self.room.log_held == 0;
        if is_stuck && reserve::give_up(&self.home) {
            let _ = self.checkpoint();
        }
        self.attempt(leaves_spare, &work)
    }

    /// Runs `work` for as many items as one transaction has room for, up to `most`. Returns how many those were.
    pub(crate) fn transact_some<T>(
        &mut self,
        mut most: usize,
        work: impl Fn(&Connection, usize) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<(usize, T)> {
        loop {
            match self.transact(|connection| work(connection, most)) {
                Err(error) if may_lack_room(&error) && most > 1 => most /= 2,
                result => return result.map(|value| (most, value)),
            }
        }
    }

    /// Runs `work` for all of the items, in order, in as many transactions as the room calls for.
    pub(crate) fn transact_in_parts<T>(
        &mut self,
        mut items: &[T],
        work: impl Fn(&Connection, &[T]) -> rusqlite::Result<()>,
    ) -> rusqlite::Result<()> {
        let mut part = items.len();
        while !items.is_empty() {
            (part, _) =
                self.transact_some(part.min(items.len()), |connection, some| work(connection, &items[..some]))?;
            items = &items[part..];
        }
        Ok(())
    }

    fn attempt<T>(
        &mut self,
        leaves_spare: bool,
        work: impl Fn(&Connection) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        let (connection, room) = (&self.connection, &mut self.room);
        let run = |sql| connection.prepare_cached(sql)?.execute([]);
        let largest_before = room.largest;
        let result = run("BEGIN IMMEDIATE").and_then(|_| work(connection)).and_then(|value| {
            let pages = Pages::of(connection)?;
            room.largest = pages.used().saturating_sub(room.pages.used()).min(LARGEST_ROW_PAGES).max(room.largest);
            if leaves_spare {
                room.hold_log()?;
                room.allocate_pages(pages.used() + room.spare_pages())?;
            }
            room.allocate_pages(pages.all)?;
            run("COMMIT")?;
            room.pages = pages;
            Ok(value)
        });
        if result.is_err() {
            room.largest = largest_before;
        }
        if !connection.is_autocommit() {
            let _ = run("ROLLBACK");
        }
        result
    }
}
