//! When keys expire.

use crate::clock::Moment;
use crate::command::table::{Command, Run, Seen, write};
use crate::error::{Error, Result, excerpt};
use crate::op::{Conditions, Op};
use crate::resp::{Args, Out};
use Unit::{Millis, Seconds, UnixMillis, UnixSeconds};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("expire key seconds [NX|XX|GT|LT]", -3, "Sets when a key expires.",
        write(|args, _, now| expire(args, Seconds, now))),
    Command::new("pexpire key milliseconds [NX|XX|GT|LT]", -3, "Sets when a key expires.",
        write(|args, _, now| expire(args, Millis, now))),
    Command::new("expireat key unix-seconds [NX|XX|GT|LT]", -3, "Sets when a key expires.",
        write(|args, _, now| expire(args, UnixSeconds, now))),
    Command::new("pexpireat key unix-milliseconds [NX|XX|GT|LT]", -3, "Sets when a key expires.",
        write(|args, _, now| expire(args, UnixMillis, now))),
    Command::new("persist key", 2, "Makes a key last.", write(persist)),
    Command::new("ttl key", 2, "Returns the seconds that a key has left.", Run::Read(|seen, out| life(seen, out, Seconds))),
    Command::new("pttl key", 2, "Returns the milliseconds that a key has left.", Run::Read(|seen, out| life(seen, out, Millis))),
    Command::new("expiretime key", 2, "Returns when a key expires.", Run::Read(|seen, out| life(seen, out, UnixSeconds))),
    Command::new("pexpiretime key", 2, "Returns when a key expires.", Run::Read(|seen, out| life(seen, out, UnixMillis))),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    Millis,
    UnixSeconds,
    UnixMillis,
}

impl Unit {
    pub fn named(args: Args, at: usize) -> Option<Unit> {
        let units = [("ex", Seconds), ("px", Millis), ("exat", UnixSeconds), ("pxat", UnixMillis)];
        units.into_iter().find(|(name, _)| args.is(at, name)).map(|(_, unit)| unit)
    }

    /// Its length in milliseconds, and the moment that it counts from.
    fn scale(self, now: Moment) -> (i64, Moment) {
        let length = if matches!(self, Seconds | UnixSeconds) { 1000 } else { 1 };
        (length, if matches!(self, Seconds | Millis) { now } else { Moment(0) })
    }

    fn deadline(self, args: Args, at: usize, now: Moment) -> Result<Moment> {
        let (length, origin) = self.scale(now);
        let millis =
            args.integer(at)?.checked_mul(length).and_then(|it| it.checked_add(origin.0 as i64));
        millis.map(|millis| Moment(millis.max(0) as u64)).ok_or_else(|| invalid_time(args))
    }

    /// For the commands that take only a positive amount.
    pub fn future_deadline(self, args: Args, at: usize, now: Moment) -> Result<Moment> {
        if args.integer(at)? <= 0 { Err(invalid_time(args)) } else { self.deadline(args, at, now) }
    }
}

fn invalid_time(args: Args) -> Error {
    Error::request(format_args!(
        "invalid expire time in '{}' command",
        excerpt(&args[0]).to_lowercase()
    ))
}

fn expire(args: Args, unit: Unit, now: Moment) -> Result<Op> {
    let mut only_if = Conditions::default();
    for option in args.from(3) {
        *match &option.to_ascii_lowercase()[..] {
            b"nx" => &mut only_if.lasting,
            b"xx" => &mut only_if.expiring,
            b"gt" => &mut only_if.later,
            b"lt" => &mut only_if.sooner,
            _ => {
                return Err(Error::request(format_args!("Unsupported option {}", excerpt(option))));
            }
        } = true;
    }
    if only_if.lasting && (only_if.expiring || only_if.later || only_if.sooner) {
        return Err(Error::request(
            "NX and XX, GT or LT options at the same time are not compatible",
        ));
    }
    if only_if.later && only_if.sooner {
        return Err(Error::request("GT and LT options at the same time are not compatible"));
    }
    Ok(Op::Expire { deadline: unit.deadline(args, 2, now)?, only_if, replies_value: false })
}

fn persist(_: Args, _: usize, _: Moment) -> Result<Op> {
    let only_if = Conditions { expiring: true, ..Conditions::default() };
    Ok(Op::Expire { deadline: Moment::NEVER, only_if, replies_value: false })
}

fn life(seen: &Seen, out: &mut Out, unit: Unit) -> Result<()> {
    let (found, (length, origin)) = (seen.found[0], unit.scale(seen.now));
    out.integer(match found.deadline {
        _ if !found.value.exists() => -2,
        Moment::NEVER => -1,
        deadline => ((deadline.millis_since(origin) + length as u64 / 2) / length as u64) as i64,
    });
    Ok(())
}
