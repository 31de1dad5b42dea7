//! Commands of the built-in keyspace that move, copy or look at whole values.

use super::connection::{ok, parse_db};
use crate::clock::Moment;
use crate::command::session::{Outcome, Turn};
use crate::command::table::{Access, Command, Keys, Run, Seen, subcommand, wrong_arity};
use crate::error::{Error, Result};
use crate::op::Op;
use crate::plain::{Item, SMALL_HASH_FIELDS, dump};
use crate::resp::{Args, Out};
use crate::value::{Value, parse_integer};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("rename key newkey", 3, "Renames a key.", Run::Plain(|turn, args| rename(turn, args, true))).keys(Keys::Two),
    Command::new("renamenx key newkey", 3, "Renames a key if the new name is free.",
        Run::Plain(|turn, args| rename(turn, args, false))).keys(Keys::Two),
    Command::new("copy source destination [DB db] [REPLACE]", -3, "Copies a key.", Run::Plain(copy)).keys(Keys::Two),
    Command::new("move key db", 3, "Moves a key to another database.", Run::Plain(move_to_db)),
    Command::new("msetnx key value [key value ...]", -3, "Sets several strings if all are absent.",
        Run::Plain(set_all_if_absent)).keys(Keys::Pairs),
    Command::new("dump key", 2, "Returns a value in Redis's own encoding.",
        Run::Read(|seen, out| Ok(out.bulk_or_nil(dump::dump(seen.found[0].value).as_deref())))).plain_only(),
    Command::new("restore key ttl payload [REPLACE] [ABSTTL] [IDLETIME seconds] [FREQ frequency]", -4,
        "Makes a key from what DUMP gave.", Run::Plain(restore)),
    Command::new("object ENCODING|REFCOUNT|IDLETIME|FREQ key", -2, "Tells how a key is kept.",
        Run::Plain(object)).keys(Keys::Second).access(Access::Reads)
        .subcommands(&[("encoding", 3), ("refcount", 3), ("idletime", 3), ("freq", 3)]),
    Command::new("memory USAGE key", -2, "Returns the bytes that a key takes.",
        Run::Plain(memory)).keys(Keys::Second).access(Access::Reads).subcommands(&[("usage", -3)]),
    Command::new("sort key [option ...]", -2, "Sorts a list or set.", Run::Read(sort)).plain_only(),
    Command::new("sort_ro key [option ...]", -2, "Sorts a list or set.", Run::Read(sort)).plain_only(),
];

const SAME: Error = Error::fixed("ERR source and destination objects are the same");

/// The built-in keyspace has no list or set to sort.
fn sort(seen: &Seen, out: &mut Out) -> Result<()> {
    if (2..seen.args.count()).any(|at| seen.args.is(at, "store")) {
        return Err(Error::request(
            "SORT with STORE needs a Redis behind Forebay: configure [redis]",
        ));
    }
    if seen.found[0].value.exists() { Err(Error::WRONG_TYPE) } else { Ok(out.array(0)) }
}

/// Returns whether it happened: the source must exist, and the target be free unless `replaces`.
fn transfer(
    turn: &Turn,
    from: &[u8],
    (db, to): (usize, &[u8]),
    replaces: bool,
    keeps: bool,
) -> Result<Option<bool>> {
    turn.refuse_routed("move", [to].into_iter(), db)?;
    let (keyspace, own, now) = (&turn.service.plain, turn.session.db, turn.now);
    Ok(keyspace.atomically([from, to].into_iter(), || {
        keyspace.peek(own, from, now, |_| ())?;
        let is_allowed = replaces || keyspace.peek(db, to, now, |_| ()).is_none();
        if is_allowed && (own, from) != (db, to) {
            let item = if keeps {
                keyspace.peek(own, from, now, Item::clone)
            } else {
                keyspace.take(own, from, now)
            };
            keyspace.put(db, to, item?, now);
        }
        Some(is_allowed)
    }))
}

fn rename(turn: &mut Turn, args: Args, replaces: bool) -> Outcome {
    let done = transfer(turn, &args[1], (turn.session.db, &args[2]), replaces, false)?;
    let done = done.ok_or(Error::fixed("ERR no such key"))?;
    if replaces { ok(turn, args) } else { Ok(turn.out().count(done.into())) }
}

fn copy(turn: &mut Turn, args: Args) -> Outcome {
    let (mut db, mut replaces, mut at) = (turn.session.db, false, 3);
    while at < args.count() {
        match () {
            () if args.is(at, "replace") => (replaces, at) = (true, at + 1),
            () if args.is(at, "db") && at + 1 < args.count() => {
                (db, at) = (parse_db(&args[at + 1])?, at + 2)
            }
            () => return Err(Error::SYNTAX.into()),
        }
    }
    turn.make_room(true)?;
    transfer_elsewhere(turn, &args[1], (db, &args[2]), replaces, true)
}

fn move_to_db(turn: &mut Turn, args: Args) -> Outcome {
    transfer_elsewhere(turn, &args[1], (parse_db(&args[2])?, &args[1]), false, false)
}

fn transfer_elsewhere(
    turn: &mut Turn,
    from: &[u8],
    to: (usize, &[u8]),
    replaces: bool,
    keeps: bool,
) -> Outcome {
    if (turn.session.db, from) == to {
        return Err(SAME.into());
    }
    let done = transfer(turn, from, to, replaces, keeps)?;
    Ok(turn.out().count((done == Some(true)).into()))
}

fn set_all_if_absent(turn: &mut Turn, args: Args) -> Outcome {
    if args.count().is_multiple_of(2) {
        return Err(wrong_arity("msetnx").into());
    }
    turn.make_room(true)?;
    let (keyspace, db, now) = (&turn.service.plain, turn.session.db, turn.now);
    let done = keyspace.atomically(args.from(1).step_by(2), || {
        let is_free =
            args.from(1).step_by(2).all(|key| keyspace.peek(db, key, now, |_| ()).is_none());
        for at in (1..args.count()).step_by(2).filter(|_| is_free) {
            keyspace.apply(db, &args[at], &Op::put(args.bytes(at + 1)), now)?;
        }
        Result::Ok(is_free)
    })?;
    Ok(turn.out().count(done.into()))
}

fn restore(turn: &mut Turn, args: Args) -> Outcome {
    let (mut replaces, mut origin, mut at) = (false, turn.now, 4);
    while at < args.count() {
        match () {
            () if args.is(at, "replace") => replaces = true,
            () if args.is(at, "absttl") => origin = Moment(0),
            // Hints for eviction, which starts afresh here.
            () if (args.is(at, "idletime") || args.is(at, "freq")) && at + 1 < args.count() => {
                at = args.integer(at + 1).map(|_| at + 1)?
            }
            () => return Err(Error::SYNTAX.into()),
        }
        at += 1;
    }
    turn.make_room(true)?;
    let (service, key, db, now) = (turn.service, &args[1], turn.session.db, turn.now);
    service.plain.atomically([key].into_iter(), || {
        if !replaces && service.plain.peek(db, key, now, |_| ()).is_some() {
            return Err(Error::fixed("BUSYKEY Target key name already exists."));
        }
        let ttl = u64::try_from(args.integer(2)?)
            .map_err(|_| Error::request("Invalid TTL value, must be >= 0"))?;
        let deadline =
            if ttl == 0 { Moment::NEVER } else { Moment((origin.0 + ttl).min(i64::MAX as u64)) };
        Ok(service.plain.put(
            db,
            key,
            Item::new(dump::restore(&args[3], service.limits.request)?, deadline, now),
            now,
        ))
    })?;
    ok(turn, args)
}

/// The name that Redis would give, which some tools ask for.
fn encoding(value: Value) -> &'static str {
    match value {
        Value::String(bytes) if parse_integer(bytes).is_ok() => "int",
        Value::String(bytes) if bytes.len() <= 44 => "embstr",
        Value::Hash(fields)
            if fields.count() <= SMALL_HASH_FIELDS
                && fields.iter().all(|(a, b)| a.len().max(b.len()) <= 64) =>
        {
            "listpack"
        }
        Value::Hash(_) => "hashtable",
        _ => "raw",
    }
}

fn object(turn: &mut Turn, args: Args) -> Outcome {
    let (name, now, counts_uses) =
        (subcommand(args), turn.now, turn.service.plain.eviction.counts_uses());
    let sampled = turn.service.hot_keys.uses(turn.session.db, &args[2], now);
    let describe = |item: &Item, out: &mut Out| match name.as_str() {
        "encoding" => Ok(out.bulk(encoding(item.found().value))),
        "idletime" => Ok(out.count(item.idle_ms(now) as usize / 1000)),
        "freq" if counts_uses => Ok(out.count(item.frequency(now).into())),
        "freq" => Ok(out.count(sampled as usize)),
        _ => Ok(out.count(1)),
    };
    look(turn, &args[2], describe)
}

fn memory(turn: &mut Turn, args: Args) -> Outcome {
    look(turn, &args[2], |item, out| Ok(out.count(item.size(&args[2]))))
}

fn look(
    turn: &mut Turn,
    key: &[u8],
    describe: impl FnOnce(&Item, &mut Out) -> Result<()>,
) -> Outcome {
    let (db, out) = (turn.session.db, turn.session.replies.out());
    Ok(turn
        .service
        .plain
        .peek(db, key, turn.now, |item| describe(item, out))
        .unwrap_or_else(|| Ok(out.nil()))?)
}
