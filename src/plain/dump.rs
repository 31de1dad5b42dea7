//! The payloads of DUMP and RESTORE: one value in Redis's RDB encoding, a version and a checksum.

use bytes::Bytes;
use crc::{CRC_64_REDIS, Crc};

use super::item::{Content, Hash};
use crate::error::{Error, Result};
use crate::value::Value;

const CHECKSUM: Crc<u64> = Crc::<u64>::new(&CRC_64_REDIS);
/// Every Redis since 5 restores it.
const VERSION: u16 = 9;
const STRING: u8 = 0;
const HASH: u8 = 4;
const HASH_AS_LISTPACK: u8 = 16;

pub fn dump(value: Value) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    match value {
        Value::Nil => return None,
        Value::String(bytes) => {
            out.push(STRING);
            put_string(&mut out, bytes);
        }
        Value::Hash(fields) => {
            out.push(HASH);
            put_length(&mut out, fields.count());
            fields.iter().flat_map(<[_; 2]>::from).for_each(|bytes| put_string(&mut out, bytes));
        }
    }
    out.extend(VERSION.to_le_bytes());
    out.extend(CHECKSUM.checksum(&out).to_le_bytes());
    Some(out)
}

fn put_length(out: &mut Vec<u8>, length: usize) {
    match length {
        0..0x40 => out.push(length as u8),
        0x40..0x4000 => out.extend((length as u16 | 0x4000).to_be_bytes()),
        _ => out.extend([0x80].into_iter().chain((length as u32).to_be_bytes())),
    }
}

fn put_string(out: &mut Vec<u8>, bytes: &[u8]) {
    put_length(out, bytes.len());
    out.extend_from_slice(bytes);
}

/// A payload may not unpack to more than `limit_bytes`.
pub fn restore(payload: &[u8], limit_bytes: usize) -> Result<Content> {
    let signed = payload
        .split_last_chunk()
        .filter(|(body, sum)| CHECKSUM.checksum(body) == u64::from_le_bytes(**sum));
    let (body, _version) = (signed.and_then(|(body, _)| body.split_last_chunk::<2>()))
        .ok_or(Error::fixed("ERR DUMP payload version or checksum are wrong"))?;
    Input { rest: body, budget: limit_bytes }.content().ok_or(Error::fixed("ERR Bad data format"))
}

struct Input<'a> {
    rest: &'a [u8],
    budget: usize,
}

impl<'a> Input<'a> {
    fn content(mut self) -> Option<Content> {
        let mut hash = Box::<Hash>::default();
        match self.byte()? {
            STRING => return self.string().map(Content::String),
            HASH => {
                for _ in 0..self.length()? {
                    hash.edit(self.string()?.into(), Some(self.string()?.into()));
                }
            }
            HASH_AS_LISTPACK => {
                let listpack = self.string()?;
                let mut items = Input { rest: listpack.get(6..)?, budget: 0 };
                while *items.rest.first()? != 0xff {
                    hash.edit(items.listpack_item()?, Some(items.listpack_item()?));
                }
            }
            _ => return None,
        }
        Some(Content::Hash(hash))
    }

    fn take(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..bytes)
    }

    fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    /// Little-endian.
    fn signed(&mut self, bytes: usize) -> Option<i64> {
        let value =
            self.take(bytes)?.iter().rev().fold(0, |sum: i64, &byte| sum << 8 | i64::from(byte));
        Some(value << (64 - 8 * bytes) >> (64 - 8 * bytes))
    }

    fn length(&mut self) -> Option<usize> {
        match self.byte()? {
            short @ 0..0x40 => Some(short.into()),
            high @ 0x40..0x80 => Some(usize::from(high & 0x3f) << 8 | usize::from(self.byte()?)),
            0x80 => Some(u32::from_be_bytes(self.take(4)?.try_into().ok()?) as usize),
            _ => None,
        }
    }

    fn string(&mut self) -> Option<Vec<u8>> {
        let Some(encoding) = self.rest.first()?.checked_sub(0xc0) else {
            return self.length().and_then(|length| self.take(length)).map(Into::into);
        };
        self.byte()?;
        match encoding {
            0..3 => Some(self.signed(1 << encoding)?.to_string().into()),
            3 => {
                let (packed, unpacked) = (self.length()?, self.length()?);
                self.budget = self.budget.checked_sub(unpacked)?;
                Input { rest: self.take(packed)?, budget: unpacked }.unpack_lzf()
            }
            _ => None,
        }
    }

    fn unpack_lzf(mut self) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        while out.len() <= self.budget
            && let Some(control) = self.byte().map(usize::from)
        {
            if control < 32 {
                out.extend(self.take(control + 1)?);
                continue;
            }
            let length =
                2 + (control >> 5) + if control >> 5 == 7 { self.byte()?.into() } else { 0 };
            let from =
                out.len().checked_sub(((control & 31) << 8) + usize::from(self.byte()?) + 1)?;
            (from..from + length).for_each(|at| out.push(out[at]));
        }
        (out.len() == self.budget).then_some(out)
    }

    fn listpack_item(&mut self) -> Option<Bytes> {
        let (before, first) = (self.rest.len(), self.byte()?);
        let number = |number: i64| Some(Bytes::from(number.to_string()));
        let length = match first {
            0x80..0xc0 => Some(usize::from(first & 0x3f)),
            0xe0..0xf0 => Some(usize::from(first & 0x0f) << 8 | usize::from(self.byte()?)),
            0xf0 => Some(self.signed(4)?.try_into().ok()?),
            _ => None,
        };
        let item = match (length, first) {
            (Some(length), _) => self.take(length).map(Bytes::copy_from_slice),
            (_, 0..0x80) => number(first.into()),
            (_, 0xc0..0xe0) => {
                number((i64::from(first) << 8 | i64::from(self.byte()?)) << 51 >> 51)
            }
            (_, 0xf1..=0xf4) => number(self.signed([2, 3, 4, 8][usize::from(first - 0xf1)])?),
            _ => None,
        };
        // Each item ends with its own length, seven bits to a byte.
        let size = before - self.rest.len();
        self.take(
            1 + [127, 16382, 2_097_150, 268_435_454].iter().filter(|&&most| size > most).count(),
        )?;
        item
    }
}
