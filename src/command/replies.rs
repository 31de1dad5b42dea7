//! Replies in the order of their commands, though some are not known yet.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::resp::{Out, Protocol};

/// Past either of these, a connection's next command waits until its client has read some replies.
const MAX_BYTES: usize = 4 << 20;
const MAX_SLOTS: usize = 2048;
const KEPT_CAPACITY_BYTES: usize = 256 << 10;

/// What a pending command keeps later ones from doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocks {
    /// It is a read.
    Writes,
    /// It is a write in a run, which only further writes of that run may follow.
    AllButItsRun,
    Everything,
}

/// A reply that is not known yet. It may encode a value, or copy RESP that came from elsewhere.
pub trait Pending: Send {
    fn poll_reply(self: Pin<&mut Self>, cx: &mut Context, out: &mut Out) -> Poll<()>;
}

impl<F: Future<Output: FnOnce(&mut Out)> + Send> Pending for F {
    fn poll_reply(self: Pin<&mut Self>, cx: &mut Context, out: &mut Out) -> Poll<()> {
        self.poll(cx).map(|write| write(out))
    }
}

#[derive(Default)]
pub struct Replies {
    /// Whole replies, ready to leave. A push may follow any of them.
    wire: Out,
    sent: usize,
    slots: VecDeque<Slot>,
    /// The slots' expected sizes, and the replies behind all but the last.
    held_bytes: usize,
    /// By [`Blocks`].
    pending: [usize; 3],
}

struct Slot {
    reply: Pin<Box<dyn Pending>>,
    blocks: Blocks,
    expected_bytes: usize,
    /// The ready replies between this one and the next slot.
    behind: Out,
}

impl Replies {
    /// Where the current command's reply goes.
    #[inline]
    pub fn out(&mut self) -> &mut Out {
        self.slots.back_mut().map_or(&mut self.wire, |slot| &mut slot.behind)
    }

    pub fn protocol(&self) -> Protocol {
        self.wire.protocol
    }

    pub fn defer(&mut self, blocks: Blocks, expected_bytes: usize, reply: Pin<Box<dyn Pending>>) {
        self.held_bytes += expected_bytes + self.last_behind_bytes();
        self.pending[blocks as usize] += 1;
        self.slots.push_back(Slot {
            reply,
            blocks,
            expected_bytes,
            behind: Out::new(self.protocol()),
        });
    }

    fn last_behind_bytes(&self) -> usize {
        self.slots.back().map_or(0, |slot| slot.behind.bytes.len())
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.slots.is_empty()
    }

    #[inline]
    pub fn pending(&self, blocks: Blocks) -> usize {
        self.pending[blocks as usize]
    }

    /// Whether all that is pending blocks just this much.
    #[inline]
    pub fn has_only(&self, blocks: Blocks) -> bool {
        self.pending(blocks) == self.slots.len()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.unsent().len() + self.held_bytes + self.last_behind_bytes() > MAX_BYTES
            || self.slots.len() >= MAX_SLOTS
    }

    /// Moves finished replies to the wire, and says whether there were any.
    pub fn resolve(&mut self, cx: &mut Context) -> bool {
        let before = self.slots.len();
        while self.unsent().len() <= MAX_BYTES
            && let Some(Poll::Ready(())) =
                self.slots.front_mut().map(|it| it.reply.as_mut().poll_reply(cx, &mut self.wire))
            && let Some(slot) = self.slots.pop_front()
        {
            let counted_behind = if self.slots.is_empty() { 0 } else { slot.behind.bytes.len() };
            self.held_bytes -= slot.expected_bytes + counted_behind;
            self.pending[slot.blocks as usize] -= 1;
            self.wire.raw(&slot.behind.bytes);
        }
        self.slots.len() < before
    }

    #[inline]
    pub fn unsent(&self) -> &[u8] {
        &self.wire.bytes[self.sent..]
    }

    pub fn mark_sent(&mut self, bytes: usize) {
        self.sent += bytes;
        if self.sent >= self.unsent().len() {
            self.wire.bytes.drain(..std::mem::take(&mut self.sent));
        }
    }

    /// Gives back what a burst of large replies took.
    pub fn shrink(&mut self) {
        if self.wire.bytes.is_empty() && self.wire.bytes.capacity() > KEPT_CAPACITY_BYTES {
            self.wire.bytes = Vec::new();
        }
    }
}
