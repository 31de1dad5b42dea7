//! Work for Redis, which travels in rounds.

use std::collections::VecDeque;

use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;

const MAX_WAITING: usize = 65_536;

/// Work that waits for its round.
pub struct Line<T> {
    waiting: Mutex<VecDeque<T>>,
    added: Notify,
}

impl<T> Default for Line<T> {
    fn default() -> Line<T> {
        Line { waiting: Mutex::default(), added: Notify::new() }
    }
}

impl<T> Line<T> {
    /// Hands the item back if the line is full.
    pub fn offer(&self, item: T) -> Option<T> {
        if self.waiting.lock().len() >= MAX_WAITING {
            return Some(item);
        }
        self.put_back(item);
        None
    }

    pub fn put_back(&self, item: T) {
        self.waiting.lock().push_back(item);
        self.added.notify_one();
    }

    pub fn take_all(&self) -> VecDeque<T> {
        std::mem::take(&mut self.waiting.lock())
    }

    /// Its last item may take it past `max_keys`.
    pub async fn next_round(&self, max_keys: usize, keys_of: fn(&T) -> usize) -> Vec<T> {
        while self.waiting.lock().is_empty() {
            self.added.notified().await;
        }
        let (mut waiting, mut keys) = (self.waiting.lock(), 0);
        let mut has_room = |item: &mut T| {
            let before = keys;
            keys += keys_of(item);
            before < max_keys
        };
        std::iter::from_fn(|| waiting.pop_front_if(&mut has_room)).collect()
    }
}

/// Runs one round at a time, so that rounds grow with load, and beside them what each leaves to do.
pub async fn keep_running<Round, Rest>(round: impl Fn() -> Round)
where
    Round: Future<Output = Vec<Rest>>,
    Rest: Future<Output = ()>,
{
    let (mut current, mut rests) = (std::pin::pin!(round()), FuturesUnordered::new());
    loop {
        tokio::select! {
            biased;
            Some(()) = rests.next() => {}
            more = &mut current => {
                rests.extend(more);
                current.set(round());
            }
        }
    }
}
