//! LCS: the longest common subsequence of two strings.

use crate::command::table::{Command, Keys, Run, Seen};
use crate::error::{Error, Result};
use crate::resp::Out;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("lcs key1 key2 [LEN] [IDX] [MINMATCHLEN length] [WITHMATCHLEN]", -3,
        "Finds what two strings have in common.", Run::Read(lcs)).keys(Keys::Two).plain_only(),
];

const MAX_TABLE_CELLS: usize = 16 << 20;

/// Where a common stretch starts in each string, and its length.
type Stretch = (usize, usize, usize);

fn lcs(seen: &Seen, out: &mut Out) -> Result<()> {
    let string = |at: usize| {
        let bytes = seen.found[at].value.string().map(Option::unwrap_or_default);
        bytes.map_err(|_| Error::request("The specified keys must contain string values"))
    };
    let (a, b, args) = (string(0)?, string(1)?, seen.args);
    let (mut only_length, mut positions, mut with_lengths, mut shortest, mut at) =
        (false, false, false, 0, 3);
    while at < args.count() {
        match () {
            () if args.is(at, "len") => only_length = true,
            () if args.is(at, "idx") => positions = true,
            () if args.is(at, "withmatchlen") => with_lengths = true,
            () if args.is(at, "minmatchlen") && at + 1 < args.count() => {
                (shortest, at) = (args.integer(at + 1)?, at + 1)
            }
            () => return Err(Error::SYNTAX),
        }
        at += 1;
    }
    if only_length && positions {
        return Err(Error::request(
            "If you want both the length and indexes, please just use IDX.",
        ));
    }
    let mut stretches = common_stretches(a, b)?;
    let common: Vec<u8> = stretches
        .iter()
        .rev()
        .flat_map(|&(start, _, length)| &a[start..start + length])
        .copied()
        .collect();
    if !positions {
        return Ok(if only_length { out.count(common.len()) } else { out.bulk(common) });
    }
    stretches.retain(|&(.., length)| length as i64 >= shortest);
    out.map(2);
    out.bulk("matches");
    out.array(stretches.len());
    for (in_a, in_b, length) in stretches {
        out.array(2 + usize::from(with_lengths));
        for start in [in_a, in_b] {
            out.array(2);
            out.count(start);
            out.count(start + length - 1);
        }
        with_lengths.then(|| out.count(length));
    }
    out.bulk("len");
    out.count(common.len());
    Ok(())
}

/// From the end of the strings. Of equally long answers it takes the one that Redis does.
fn common_stretches(a: &[u8], b: &[u8]) -> Result<Vec<Stretch>> {
    let width = b.len() + 1;
    let cells = Some((a.len() + 1).saturating_mul(width)).filter(|&cells| cells <= MAX_TABLE_CELLS);
    let mut lengths = vec![
        0u32;
        cells.ok_or(Error::request(
            "the strings are too long for LCS: their lengths multiply to over 16 million"
        ))?
    ];
    for (i, j) in (1..=a.len()).flat_map(|i| (1..=b.len()).map(move |j| (i, j))) {
        let (cell, above) = (i * width + j, (i - 1) * width + j);
        lengths[cell] = if a[i - 1] == b[j - 1] {
            lengths[above - 1] + 1
        } else {
            lengths[above].max(lengths[cell - 1])
        };
    }
    let (mut i, mut j, mut stretches) = (a.len(), b.len(), Vec::<Stretch>::new());
    while i > 0 && j > 0 {
        if a[i - 1] == b[j - 1] {
            let so_far =
                stretches.pop_if(|last| (last.0, last.1) == (i, j)).map_or(0, |last| last.2);
            (i, j) = (i - 1, j - 1);
            stretches.push((i, j, so_far + 1));
        } else if lengths[(i - 1) * width + j] > lengths[i * width + j - 1] {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    Ok(stretches)
}
