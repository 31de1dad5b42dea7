//! A connection's read buffer and the framer over it.
//!
//! The framer resumes where it stopped, so a command costs the same however it is split, and it
//! reserves nothing for a length that was only declared.

use super::args::{Args, Span};
use super::inline;
use crate::error::{Error, Result};

const INITIAL_BYTES: usize = 4 << 10;
/// A busy connection's buffer grows to this, so that one read takes a whole pipeline.
const WORKING_BYTES: usize = 64 << 10;
const INLINE_BYTES: usize = 64 << 10;
/// `$0\r\n\r\n`
const SHORTEST_WORD_BYTES: usize = 6;
const MAX_LENGTH_DIGITS: usize = 18;

#[derive(Default)]
pub struct Inbox {
    buffer: Vec<u8>,
    filled: usize,
    /// Where the command that is being framed starts, and how far framing has come.
    command_start: usize,
    cursor: usize,
    /// Words that the command being framed still lacks.
    words_due: usize,
    /// The words of framed commands, then those of the command being framed.
    words: Vec<Span>,
    /// For each framed command, where its words end in `words`.
    ends: Vec<usize>,
    consumed: usize,
    /// Reported once the commands before it have been consumed.
    fault: Option<Error>,
}

impl Inbox {
    /// Room for the next read.
    pub fn spare(&mut self) -> &mut [u8] {
        let (needed_from, was_full) = (self.needed_from(), self.filled == self.buffer.len());
        if needed_from > 0 && needed_from >= self.filled - needed_from {
            self.discard(needed_from);
        }
        if self.filled == 0 && self.buffer.len() > WORKING_BYTES {
            self.buffer = vec![0; WORKING_BYTES];
            self.words.shrink_to(WORKING_BYTES / SHORTEST_WORD_BYTES);
        } else if self.filled == self.buffer.len() || was_full && self.buffer.len() < WORKING_BYTES
        {
            self.buffer.resize((self.buffer.len() * 3 / 2).max(INITIAL_BYTES).min(self.cap()), 0);
        }
        &mut self.buffer[self.filled..]
    }

    /// Growth stops at the working size once, so that a buffer of that size is kept.
    fn cap(&self) -> usize {
        if self.buffer.len() < WORKING_BYTES { WORKING_BYTES } else { usize::MAX }
    }

    pub fn received(&mut self, bytes: usize) {
        self.filled += bytes;
    }

    /// Bytes of commands that have not been consumed.
    pub fn backlog_bytes(&self) -> usize {
        self.filled - self.needed_from()
    }

    fn needed_from(&self) -> usize {
        match self.ready() {
            0 => self.command_start,
            _ => self.words[self.first_word(self.consumed)].start as usize,
        }
    }

    fn discard(&mut self, bytes: usize) {
        self.forget_consumed();
        self.buffer.copy_within(bytes..self.filled, 0);
        self.filled -= bytes;
        self.command_start -= bytes;
        self.cursor -= bytes;
        for word in &mut self.words {
            *word = Span::new(word.start as usize - bytes, word.end as usize - bytes);
        }
    }

    fn forget_consumed(&mut self) {
        let words = self.first_word(self.consumed);
        self.words.drain(..words);
        self.ends.drain(..std::mem::take(&mut self.consumed));
        self.ends.iter_mut().for_each(|end| *end -= words);
    }

    fn first_word(&self, command: usize) -> usize {
        command.checked_sub(1).map_or(0, |previous| self.ends[previous])
    }

    /// Commands that are framed and not yet consumed.
    pub fn ready(&self) -> usize {
        self.ends.len() - self.consumed
    }

    #[inline]
    pub fn command(&self, index: usize) -> Args<'_> {
        let index = self.consumed + index;
        Args { buffer: &self.buffer, spans: &self.words[self.first_word(index)..self.ends[index]] }
    }

    pub fn consume(&mut self, commands: usize) {
        self.consumed += commands;
    }

    /// Frames until `wanted` commands are ready or the bytes run out, and says how many are.
    /// After an error the stream has no known boundary, and must be closed.
    pub fn frame(&mut self, wanted: usize, limit_bytes: usize) -> Result<usize> {
        self.forget_consumed();
        while self.fault.is_none() && self.ready() < wanted {
            match self.frame_one(limit_bytes) {
                Ok(true) => self.finish_command(),
                Ok(false) => break,
                Err(fault) => self.fault = Some(fault),
            }
        }
        match &self.fault {
            Some(fault) if self.ready() == 0 => Err(fault.clone()),
            _ => Ok(self.ready()),
        }
    }

    fn finish_command(&mut self) {
        self.command_start = self.cursor;
        if self.words.len() > self.first_word(self.ends.len()) {
            self.ends.push(self.words.len());
        }
    }

    #[inline]
    fn frame_one(&mut self, limit_bytes: usize) -> Result<bool> {
        let input = &self.buffer[..self.filled];
        if self.words_due == 0 {
            match input.get(self.command_start) {
                None => return Ok(false),
                Some(b'*') => {}
                Some(_) => return self.frame_inline(),
            }
            let Some((count, next)) = length_line(input, self.cursor, "multibulk")? else {
                return Ok(false);
            };
            if count > (limit_bytes / SHORTEST_WORD_BYTES) as i64 {
                return Err(too_large("multibulk", limit_bytes));
            }
            (self.words_due, self.cursor) = (count.max(0) as usize, next);
        }
        let (mut cursor, mut words_due) = (self.cursor, self.words_due);
        let limit = self.command_start + limit_bytes;
        while words_due > 0
            && let Some(word) = bulk(input, cursor, limit, limit_bytes)?
        {
            self.words.push(word);
            (words_due, cursor) = (words_due - 1, word.end as usize + 2);
        }
        (self.cursor, self.words_due) = (cursor, words_due);
        Ok(words_due == 0)
    }

    #[cold]
    fn frame_inline(&mut self) -> Result<bool> {
        let newline = memchr::memchr(b'\n', &self.buffer[self.cursor..self.filled]);
        self.cursor = newline.map_or(self.filled, |offset| self.cursor + offset);
        if self.cursor - self.command_start > INLINE_BYTES {
            return Err(fault("too big inline request"));
        }
        if newline.is_some() {
            inline::split(&mut self.buffer, self.command_start..self.cursor, &mut self.words)
                .ok_or_else(|| fault("unbalanced quotes in request"))?;
            self.cursor += 1;
        }
        Ok(newline.is_some())
    }
}

/// The bulk string at `at`, once it is whole. It may reach as far as `limit`.
#[inline(always)]
fn bulk(input: &[u8], at: usize, limit: usize, limit_bytes: usize) -> Result<Option<Span>> {
    match input.get(at) {
        None => return Ok(None),
        Some(b'$') => {}
        Some(other) => {
            return Err(fault(format_args!("expected '$', got '{}'", other.escape_ascii())));
        }
    }
    let Some((length, start)) = length_line(input, at, "bulk")? else { return Ok(None) };
    let end = start + usize::try_from(length).map_err(|_| fault("invalid bulk length"))?;
    match input.get(end..end + 2) {
        _ if end > limit => Err(too_large("bulk", limit_bytes)),
        None => Ok(None),
        Some(b"\r\n") => Ok(Some(Span::new(start, end))),
        Some(_) => Err(fault("a bulk string is longer than its declared length")),
    }
}

/// Reads the number after the marker at `at`, and where the next line starts.
#[inline(always)]
fn length_line(input: &[u8], at: usize, what: &str) -> Result<Option<(i64, usize)>> {
    let value = |digit: &u8| i64::from(digit - b'0');
    match &input[at + 1..] {
        [ones @ b'0'..=b'9', b'\r', b'\n', ..] => Ok(Some((value(ones), at + 4))),
        [tens @ b'0'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', ..] => {
            Ok(Some((value(tens) * 10 + value(ones), at + 5)))
        }
        _ => long_length_line(input, at, what),
    }
}

fn long_length_line(input: &[u8], at: usize, what: &str) -> Result<Option<(i64, usize)>> {
    let negative = input.get(at + 1) == Some(&b'-');
    let first = at + 1 + usize::from(negative);
    let (mut number, mut end) = (0, first);
    while let Some(digit @ b'0'..=b'9') = input.get(end)
        && end - first < MAX_LENGTH_DIGITS
    {
        (number, end) = (number * 10 + i64::from(digit - b'0'), end + 1);
    }
    match &input[end..] {
        [b'\r', b'\n', ..] if end > first => {
            Ok(Some((if negative { -number } else { number }, end + 2)))
        }
        [] | [b'\r'] => Ok(None),
        _ => Err(fault(format_args!("invalid {what} length"))),
    }
}

#[cold]
fn fault(cause: impl std::fmt::Display) -> Error {
    Error::request(format_args!("Protocol error: {cause}"))
}

#[cold]
fn too_large(what: &str, limit_bytes: usize) -> Error {
    fault(format_args!("invalid {what} length: a request may have at most {limit_bytes} bytes"))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use redis_protocol::resp2::encode::extend_encode_borrowed;
    use redis_protocol::resp2::types::BorrowedFrame;

    use super::*;

    type Command = Vec<Vec<u8>>;

    /// Consumes one command a read at most, so that framed ones live through compaction.
    fn frame_all(mut input: &[u8], read_bytes: usize) -> (Vec<Command>, Option<String>) {
        let (mut inbox, mut commands) = (Inbox::default(), Vec::new());
        loop {
            let spare = inbox.spare();
            let bytes = read_bytes.min(spare.len()).min(input.len());
            spare[..bytes].copy_from_slice(&input[..bytes]);
            inbox.received(bytes);
            input = &input[bytes..];
            match inbox.frame(4, 1 << 20) {
                Err(fault) => return (commands, Some(fault.to_string())),
                Ok(0) if input.is_empty() => return (commands, None),
                Ok(0) => {}
                Ok(_) => {
                    commands.push(inbox.command(0).from(0).map(<[u8]>::to_vec).collect());
                    inbox.consume(1);
                }
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn reads_back_what_another_encoder_wrote(
            commands in vec(vec(vec(any::<u8>(), 0..1200), 1..5), 0..12),
            read_bytes in prop_oneof![1..8usize, 8..9000usize],
        ) {
            let mut wire = bytes::BytesMut::new();
            for command in &commands {
                let words: Vec<_> = command.iter().map(|w| BorrowedFrame::BulkString(w)).collect();
                extend_encode_borrowed(&mut wire, &BorrowedFrame::Array(&words), false).unwrap();
            }
            prop_assert_eq!(frame_all(&wire, read_bytes), (commands, None));
        }

        #[test]
        fn noise_frames_the_same_however_it_is_split(noise in "([*$12 a\"'\\\\x-]|\r\n|\n){0,40}") {
            prop_assert_eq!(frame_all(noise.as_bytes(), 1), frame_all(noise.as_bytes(), 999));
        }
    }

    #[test]
    fn inline_commands_take_quotes_escapes_and_either_line_end() {
        let (commands, fault) = frame_all(b"PING\r\n\r\nSET 'a\\'b' \"x\\x41\\n y\" \"\"\n", 3);
        let words = |words: &[&str]| words.iter().map(|w| w.as_bytes().to_vec()).collect();
        let expected: Vec<Command> = vec![words(&["PING"]), words(&["SET", "a'b", "xA\n y", ""])];
        assert_eq!((commands, fault), (expected, None));
    }

    #[test]
    fn a_bad_frame_names_its_cause_after_the_commands_before_it() {
        for (input, cause) in [
            ("*x\r\n", "invalid multibulk length"),
            ("*999999999\r\n", "at most 1048576 bytes"),
            ("*1\r\n:1\r\n", "expected '$', got ':'"),
            ("*1\r\n$-1\r\n", "invalid bulk length"),
            ("*1\r\n$9999999999999999999999\r\n", "invalid bulk length"),
            ("*1\r\n$2000000\r\n", "at most 1048576 bytes"),
            ("*1\r\n$1\r\nabc\r\n", "longer than its declared length"),
            ("GET \"a\n", "unbalanced quotes"),
            (&"a".repeat(70_000), "too big inline request"),
        ] {
            let (commands, fault) = frame_all(format!("PING\n{input}").as_bytes(), 999);
            assert_eq!(commands.len(), 1);
            assert!(fault.as_ref().is_some_and(|fault| fault.contains(cause)), "{fault:?}");
        }
    }
}
