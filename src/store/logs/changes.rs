//! Waking followers when a log grows, through one inotify instance for them all.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use inotify::{Inotify, WatchDescriptor, WatchMask, Watches};
use tokio::sync::watch;

/// How often to look at a file that inotify cannot watch: one that does not exist yet, or any
/// once the user's watches have run out.
const POLL_UNWATCHED: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Shared {
    /// Made when the first follower needs it.
    watches: Option<Watches>,
    files: HashMap<WatchDescriptor, watch::Sender<()>>,
}

#[derive(Clone, Default)]
pub struct Changes(Arc<Mutex<Shared>>);

pub struct Subscription {
    changes: Changes,
    watched: Option<(WatchDescriptor, watch::Receiver<()>)>,
}

impl Changes {
    /// Watches a file, or all that is directly in a folder. Must be called on a tokio runtime.
    pub fn subscribe(&self, path: &Path) -> Subscription {
        let mut shared = self.lock();
        if shared.watches.is_none() {
            shared.watches = self.start();
        }
        let descriptor = shared.watches.as_mut().and_then(|watches| {
            watches.add(path, WatchMask::MODIFY | WatchMask::ATTRIB | WatchMask::CREATE | WatchMask::MOVED_TO).ok()
        });
        let watched =
            descriptor.map(|descriptor| (descriptor.clone(), shared.files.entry(descriptor).or_default().subscribe()));
        Subscription { changes: self.clone(), watched }
    }

    fn start(&self) -> Option<Watches> {
        let mut events = Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 1024])).ok()?;
        let watches = events.watches();
        let changes = self.clone();
        tokio::spawn(async move {
            while let Some(Ok(event)) = events.next().await {
                let shared = changes.lock();
                match event.mask.contains(inotify::EventMask::Q_OVERFLOW) {
                    // Events were dropped, so any file may have grown.
                    true => {
                        for file in shared.files.values() {
                            file.send_replace(());
                        }
                    }
                    false => {
                        if let Some(file) = shared.files.get(&event.wd) {
                            file.send_replace(());
                        }
                    }
                }
            }
        });
        Some(watches)
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Subscription {
    pub fn is_watching(&self) -> bool {
        self.watched.is_some()
    }

    /// Returns when the file may have changed since the last call.
    pub async fn changed(&mut self) {
        match &mut self.watched {
            Some((_, changes)) => _ = changes.changed().await,
            None => tokio::time::sleep(POLL_UNWATCHED).await,
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let Some((descriptor, _own)) = self.watched.take() else { return };
        let mut shared = self.changes.lock();
        if shared.files.get(&descriptor).is_some_and(|file| file.receiver_count() == 1) {
            shared.files.remove(&descriptor);
            let _ = shared.watches.as_mut().map(|watches| watches.remove(descriptor));
        }
    }
}
