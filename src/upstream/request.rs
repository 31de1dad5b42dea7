//! Commands on their way to Redis, and what came back.

use smallvec::SmallVec;

use crate::error::Error;
use crate::resp::{Out, Raw};
use crate::value::{put_bulk, put_length};

#[derive(Clone, Default)]
pub struct Request {
    pub(super) bytes: Vec<u8>,
    pub(super) commands: usize,
    /// How many commands at its start are ours, and have their replies dropped.
    pub(super) hidden: usize,
    /// It may wait in Redis for as long as it likes.
    pub is_blocking: bool,
    /// Commands that stay together, in a cluster.
    units: Vec<Unit>,
}

#[derive(Clone, Copy)]
struct Unit {
    slot: Option<u16>,
    start: usize,
    commands_before: usize,
}

#[derive(Default)]
pub struct Response {
    pub bytes: Vec<u8>,
    /// Where each reply ends.
    pub(super) ends: SmallVec<[usize; 16]>,
}

impl Request {
    pub fn of<W: AsRef<[u8]>>(
        slot: Option<u16>,
        words: impl IntoIterator<Item = W, IntoIter: ExactSizeIterator>,
    ) -> Request {
        let mut request = Request::default();
        request.add(slot, words);
        request
    }

    /// A command with no slot goes with the one before it, as EXEC does.
    #[inline]
    pub fn add<W: AsRef<[u8]>>(
        &mut self,
        slot: Option<u16>,
        words: impl IntoIterator<Item = W, IntoIter: ExactSizeIterator>,
    ) {
        if slot.is_some() {
            self.units.push(Unit { slot, start: self.bytes.len(), commands_before: self.commands });
        } else if self.bytes.capacity() == 0 {
            self.bytes.reserve(512);
        }
        let words = words.into_iter();
        put_length(&mut self.bytes, b'*', words.len());
        words.for_each(|word| put_bulk(&mut self.bytes, word.as_ref()));
        self.commands += 1;
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.commands == 0
    }

    pub(super) fn append(&mut self, other: &Request) {
        self.bytes.extend_from_slice(&other.bytes);
        self.commands += other.commands;
        self.is_blocking |= other.is_blocking;
    }

    /// This request, behind commands whose replies nobody wants.
    #[must_use]
    pub fn after(self, mut preamble: Request) -> Request {
        preamble.hidden = preamble.commands + self.hidden;
        preamble.append(&self);
        preamble
    }

    pub(super) fn into_units(self) -> Vec<(Option<u16>, Request)> {
        let mut units = self.units.clone();
        if units.first().is_none_or(|first| first.start > 0) {
            units.insert(0, Unit { slot: None, start: 0, commands_before: 0 });
        }
        units.push(Unit { slot: None, start: self.bytes.len(), commands_before: self.commands });
        let part = |pair: &[Unit]| {
            let (bytes, commands) = (
                self.bytes[pair[0].start..pair[1].start].to_vec(),
                pair[1].commands_before - pair[0].commands_before,
            );
            (
                pair[0].slot,
                Request { bytes, commands, is_blocking: self.is_blocking, ..Request::default() },
            )
        };
        units.windows(2).map(part).collect()
    }
}

impl Response {
    pub(super) fn failed(replies: usize, error: &Error) -> Response {
        let mut response = Response::default();
        response.fill(replies, error);
        response
    }

    /// Drops a reply that is cut short, and answers with `error` until there are `replies`.
    pub(super) fn fill(&mut self, replies: usize, error: &Error) {
        let mut line = Out::default();
        line.error(error);
        self.bytes.truncate(self.ends.last().copied().unwrap_or_default());
        (self.ends.len()..replies).for_each(|_| self.push(Raw(&line.bytes)));
    }

    pub(super) fn push(&mut self, reply: Raw) {
        self.bytes.extend_from_slice(reply.0);
        self.ends.push(self.bytes.len());
    }

    pub fn replies(&self) -> impl DoubleEndedIterator<Item = Raw<'_>> {
        let start = |index: usize| index.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.ends.iter().enumerate().map(move |(index, &end)| Raw(&self.bytes[start(index)..end]))
    }

    pub fn last(&self) -> Raw<'_> {
        self.replies().next_back().unwrap_or_default()
    }
}
