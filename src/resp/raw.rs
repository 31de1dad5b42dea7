//! Replies that come from another server. They are passed on as they are, so all that is needed is
//! where each ends, and now and then a look inside.

use crate::error::{Error, Result};

/// No reply has a longer line, an error's included.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Finds the end of a reply without holding it, however it is split or nested.
#[derive(Default)]
pub struct Scanner {
    /// Values that the current reply still lacks; 0 between replies.
    values_due: u64,
    /// What is left of a bulk string, with its CRLF.
    bytes_due: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

impl Scanner {
    /// Returns how much of `input` belongs to the current reply, and whether that completes it.
    /// A line that is cut short is left for the next call.
    #[inline]
    pub fn advance(&mut self, input: &[u8]) -> std::result::Result<(usize, bool), Malformed> {
        let mut at = 0;
        loop {
            if self.bytes_due > 0 {
                let bytes = self.bytes_due.min(input.len() - at);
                (at, self.bytes_due) = (at + bytes, self.bytes_due - bytes);
                if self.bytes_due > 0 || self.values_due == 0 {
                    return Ok((at, self.bytes_due == 0));
                }
            }
            let Some(length) = input[at..].iter().position(|&byte| byte == b'\n') else {
                return if input.len() - at > MAX_LINE_BYTES {
                    Err(Malformed)
                } else {
                    Ok((at, false))
                };
            };
            let [marker, text @ .., b'\r'] = &input[at..at + length] else { return Err(Malformed) };
            let count = || if text == b"-1" { Ok(None) } else { number(text).map(Some) };
            let children = match marker {
                b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => 0,
                b'$' | b'=' | b'!' => {
                    self.bytes_due = count()?.map_or(0, |bytes| bytes as usize + 2);
                    0
                }
                b'*' | b'~' | b'>' => count()?.unwrap_or(0),
                b'%' => number(text)? * 2,
                // Attributes, and then the value that they belong to.
                b'|' => number(text)? * 2 + 1,
                _ => return Err(Malformed),
            };
            (at, self.values_due) =
                (at + length + 1, self.values_due.saturating_sub(1).saturating_add(children));
            if self.values_due == 0 && self.bytes_due == 0 {
                return Ok((at, true));
            }
        }
    }
}

#[inline]
fn number(digits: &[u8]) -> std::result::Result<u64, Malformed> {
    let is_valid = (1..=12).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    is_valid
        .then(|| digits.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0')))
        .ok_or(Malformed)
}

/// One whole reply. Asked for what it is not, it gives nothing.
#[derive(Clone, Copy, Default)]
pub struct Raw<'a>(pub &'a [u8]);

impl<'a> Raw<'a> {
    /// Its marker, the rest of its first line, and what follows.
    fn parts(self) -> (u8, &'a [u8], &'a [u8]) {
        match memchr::memchr(b'\n', self.0).map(|end| self.0.split_at(end + 1)) {
            Some(([marker, line @ .., b'\r', b'\n'], rest)) => (*marker, line, rest),
            _ => (0, &[], &[]),
        }
    }

    pub fn error_line(self) -> Option<&'a [u8]> {
        self.0.starts_with(b"-").then(|| self.parts().1)
    }

    pub fn ok(self) -> Result<Raw<'a>> {
        self.error_line().map_or(Ok(self), |line| Err(Error::relayed(line)))
    }

    pub fn is_nil(self) -> bool {
        matches!(self.parts(), (b'_', ..) | (b'$' | b'*', b"-1", _))
    }

    /// A string of any kind, or a number's digits.
    pub fn bytes(self) -> Option<&'a [u8]> {
        match self.parts() {
            (b'+' | b':', line, _) => Some(line),
            (b'$', _, rest) => rest.strip_suffix(b"\r\n"),
            _ => None,
        }
    }

    pub fn text(self) -> &'a str {
        self.bytes().and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default()
    }

    pub fn integer(self) -> i64 {
        self.text().parse().unwrap_or_default()
    }

    /// The values of an aggregate; a map's names and values in turn.
    pub fn items(self) -> impl Iterator<Item = Raw<'a>> + Clone {
        let (marker, _, rest) = self.parts();
        let mut rest = if b"*~%>".contains(&marker) { rest } else { &[] };
        std::iter::from_fn(move || {
            let (length, _) =
                Scanner::default().advance(rest).ok().filter(|(_, is_whole)| *is_whole)?;
            rest.split_off(..length).map(Raw)
        })
    }

    pub fn item(self, index: usize) -> Raw<'a> {
        self.items().nth(index).unwrap_or_default()
    }

    /// The value behind `name` in a map, or in an array that stands for one.
    pub fn field(self, name: &str) -> Raw<'a> {
        let mut pairs = self.items().step_by(2).zip(self.items().skip(1).step_by(2));
        pairs.find(|(key, _)| key.text() == name).unwrap_or_default().1
    }

    pub fn contains(self, word: &str) -> bool {
        self.items().any(|item| item.text() == word)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPLIES: [&str; 8] = [
        "+OK\r\n",
        "$-1\r\n",
        "*0\r\n",
        "$4\r\n\r\n\r\n\r\n",
        "*2\r\n*1\r\n$0\r\n\r\n*-1\r\n",
        "%1\r\n+a\r\n~2\r\n,1.5\r\n#t\r\n",
        "|1\r\n+ttl\r\n:3\r\n=5\r\ntxt:a\r\n",
        "-ERR no\r\n",
    ];

    #[test]
    fn replies_end_where_they_do_however_they_are_split() {
        let wire = REPLIES.concat();
        for read_bytes in 1..wire.len() {
            let (mut scanner, mut at, mut lengths) = (Scanner::default(), 0, vec![0]);
            for filled in (0..wire.len()).step_by(read_bytes).chain([wire.len()]) {
                while let Ok((used @ 1.., is_whole)) = scanner.advance(&wire.as_bytes()[at..filled])
                {
                    (at, *lengths.last_mut().unwrap()) =
                        (at + used, lengths.last().unwrap() + used);
                    lengths.extend(is_whole.then_some(0));
                }
            }
            assert_eq!(lengths[..REPLIES.len()], REPLIES.map(str::len));
        }
    }

    #[test]
    fn what_is_no_reply_is_refused() {
        for wire in ["HTTP/1.1 400\r\n", "$x\r\n", "*-2\r\n", "+OK\n", "$99999999999999999999\r\n"]
        {
            assert_eq!(Scanner::default().advance(wire.as_bytes()), Err(Malformed), "{wire}");
        }
    }
}
