//! Inline commands: words split by spaces, with quotes and escapes as redis-cli reads them.

use std::ops::Range;

use super::args::Span;

/// Splits `buffer[line]` into words, unescaping in place. `None` means unbalanced quotes.
pub(super) fn split(buffer: &mut [u8], line: Range<usize>, words: &mut Vec<Span>) -> Option<()> {
    let buffer = &mut buffer[..line.end];
    let mut at = line.start;
    loop {
        while buffer.get(at).is_some_and(u8::is_ascii_whitespace) {
            at += 1;
        }
        if at == line.end {
            return Some(());
        }
        let (end, next) = word(buffer, at)?;
        words.push(Span::new(at, end));
        at = next;
    }
}

/// Returns where the unescaped word ends, and where its source does.
fn word(buffer: &mut [u8], start: usize) -> Option<(usize, usize)> {
    let (mut end, mut at, mut quote) = (start, start, None);
    loop {
        let (byte, width) = match (quote, &buffer[at..]) {
            (None, [] | [b' ' | b'\t' | b'\r', ..]) => return Some((end, at)),
            (None, [opening @ (b'"' | b'\''), ..]) => {
                (quote, at) = (Some(*opening), at + 1);
                continue;
            }
            (Some(_), []) => return None,
            (Some(opening), [closing, rest @ ..]) if opening == *closing => {
                return rest.first().is_none_or(u8::is_ascii_whitespace).then_some((end, at + 1));
            }
            (Some(b'"'), [b'\\', escaped, rest @ ..]) => unescape(*escaped, rest),
            (Some(b'\''), [b'\\', b'\'', ..]) => (b'\'', 2),
            (_, [byte, ..]) => (*byte, 1),
        };
        buffer[end] = byte;
        (end, at) = (end + 1, at + width);
    }
}

fn unescape(escaped: u8, rest: &[u8]) -> (u8, usize) {
    let nibble = |index: usize| char::from(*rest.get(index)?).to_digit(16);
    match (escaped, nibble(0), nibble(1)) {
        (b'x', Some(high), Some(low)) => ((high * 16 + low) as u8, 4),
        (b'n', ..) => (b'\n', 2),
        (b'r', ..) => (b'\r', 2),
        (b't', ..) => (b'\t', 2),
        (b'b', ..) => (0x08, 2),
        (b'a', ..) => (0x07, 2),
        (other, ..) => (other, 2),
    }
}
