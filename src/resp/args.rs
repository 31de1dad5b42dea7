//! One command's words, as offsets into the buffer that they arrived in.

use std::ops::Index;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::error::Result;
use crate::value::parse_integer;

#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub fn new(start: usize, end: usize) -> Span {
        Span { start: start as u32, end: end as u32 }
    }
}

/// Word 0 is the command's name.
#[derive(Clone, Copy)]
pub struct Args<'a> {
    pub(super) buffer: &'a [u8],
    pub(super) spans: &'a [Span],
}

impl<'a> Args<'a> {
    pub fn count(self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<&'a [u8]> {
        self.spans.get(index).map(|span| &self.buffer[span.start as usize..span.end as usize])
    }

    pub fn from(self, index: usize) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone {
        let spans = self.spans.get(index..).unwrap_or_default();
        spans.iter().map(move |span| &self.buffer[span.start as usize..span.end as usize])
    }

    /// A copy: a slice of the read buffer would keep all of it alive.
    pub fn bytes(self, index: usize) -> Bytes {
        Bytes::copy_from_slice(&self[index])
    }

    pub fn integer(self, index: usize) -> Result<i64> {
        parse_integer(&self[index])
    }

    /// As Redis compares a keyword: up to a NUL. Otherwise a word could mean more to the upstream
    /// than it did to our checks.
    pub fn is(self, index: usize, keyword: &str) -> bool {
        let split = self.get(index).and_then(|word| word.split_at_checked(keyword.len()));
        split.is_some_and(|(head, rest)| {
            head.eq_ignore_ascii_case(keyword.as_bytes()) && matches!(rest, [] | [0, ..])
        })
    }

    pub fn to_owned(self) -> OwnedArgs {
        self.from(0).collect()
    }
}

impl<'a> FromIterator<&'a [u8]> for OwnedArgs {
    #[inline]
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(words: I) -> OwnedArgs {
        let mut owned = OwnedArgs::default();
        for word in words {
            owned.spans.push(Span::new(owned.buffer.len(), owned.buffer.len() + word.len()));
            owned.buffer.extend_from_slice(word);
        }
        owned
    }
}

impl Index<usize> for Args<'_> {
    type Output = [u8];

    #[inline]
    fn index(&self, index: usize) -> &[u8] {
        self.get(index).expect("the arity was checked")
    }
}

/// A command that outlives the read buffer.
#[derive(Clone, Default)]
pub struct OwnedArgs {
    buffer: SmallVec<[u8; 48]>,
    spans: SmallVec<[Span; 3]>,
}

impl OwnedArgs {
    pub fn size(&self) -> usize {
        self.buffer.len() + size_of_val(&self.spans[..]) + size_of::<OwnedArgs>()
    }

    pub fn view(&self) -> Args<'_> {
        Args { buffer: &self.buffer, spans: &self.spans }
    }
}
