//! Hashes.

use super::listing::{Filter, parse_cursor};
use super::strings::{bulks, check_size};
use crate::clock::Moment;
use crate::command::table::{Command, Run, Seen, WriteReply, Writing, write, wrong_arity};
use crate::error::{Error, Result, excerpt};
use crate::op::Op;
use crate::plain::SMALL_HASH_FIELDS;
use crate::resp::{Args, Out, Protocol};
use crate::value::{Fields, Value};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("hget key field", 3, "Returns a field.",
        Run::Read(|seen, out| field(seen).map(|value| out.bulk_or_nil(value)))),
    Command::new("hexists key field", 3, "Tells whether a field exists.",
        Run::Read(|seen, out| field(seen).map(|value| out.count(value.is_some().into())))),
    Command::new("hstrlen key field", 3, "Returns a field's length.",
        Run::Read(|seen, out| field(seen).map(|value| out.count(value.map_or(0, <[u8]>::len))))),
    Command::new("hmget key field [field ...]", -3, "Returns several fields.", Run::Read(get_many)),
    Command::new("hgetall key", 2, "Returns all fields.",
        Run::Read(|seen, out| fields(seen).map(|all| out.fields(all)))),
    Command::new("hlen key", 2, "Counts the fields.",
        Run::Read(|seen, out| fields(seen).map(|all| out.count(all.count())))),
    Command::new("hkeys key", 2, "Returns the fields' names.", Run::Read(|seen, out| list(seen, out, false))),
    Command::new("hvals key", 2, "Returns the fields' values.", Run::Read(|seen, out| list(seen, out, true))),
    Command::new("hrandfield key [count] [WITHVALUES]", -2, "Returns fields at random.", Run::Read(random)),
    Command::new("hscan key cursor [MATCH pattern] [COUNT count]", -3, "Lists fields a few at a time.", Run::Read(scan)),
    Command::new("hincrbyfloat key field increment", 4, "Adds a fraction to a field.",
        write(|args, _, _| Ok(Op::AddFloat { field: Some(args.bytes(2)), delta: args.bytes(3) }))).plain_only(),
    Command::new("hset key field value [field value ...]", -4, "Sets fields.", write(set)),
    Command::new("hmset key field value [field value ...]", -4, "Sets fields.",
        Run::Write(Writing { op: set, reply: WriteReply::Ok })),
    Command::new("hsetnx key field value", 4, "Sets a field if it is absent.",
        write(|args, _, _| Ok(Op::SetFields { fields: vec![(args.bytes(2), args.bytes(3))], only_new: true }))),
    Command::new("hdel key field [field ...]", -3, "Removes fields.",
        write(|args, _, _| Ok(Op::DeleteFields((2..args.count()).map(|at| args.bytes(at)).collect())))),
    Command::new("hincrby key field increment", 4, "Adds a number to a field.",
        write(|args, _, _| Ok(Op::Increment { field: Some(args.bytes(2)), delta: args.integer(3)? }))),
];

fn fields<'a>(seen: &Seen<'a>) -> Result<Fields<'a>> {
    seen.found[0].value.fields()
}

fn field<'a>(seen: &Seen<'a>) -> Result<Option<&'a [u8]>> {
    Ok(fields(seen)?.get(&seen.args[2]))
}

fn get_many(seen: &Seen, out: &mut Out) -> Result<()> {
    let all = fields(seen)?;
    bulks(seen.args.from(2).map(|name| all.get(name)), out)
}

fn list(seen: &Seen, out: &mut Out, values: bool) -> Result<()> {
    let all = fields(seen)?;
    out.array(all.count());
    all.iter().for_each(|(name, value)| out.bulk(if values { value } else { name }));
    Ok(())
}

fn random(seen: &Seen, out: &mut Out) -> Result<()> {
    const MAX_REPEATS: u64 = 1 << 24;
    let args = seen.args;
    if args.count() == 2 {
        let all = fields(seen)?;
        out.bulk_or_nil(
            fastrand::choice(0..all.count()).and_then(|index| all.nth(index)).map(|it| it.0),
        );
        return Ok(());
    }
    let (count, with_values) = (args.integer(2)?, args.is(3, "withvalues"));
    if args.count() > 3 + usize::from(with_values) {
        return Err(Error::SYNTAX);
    }
    let all = fields(seen)?;
    let picks: Vec<usize> = match usize::try_from(count) {
        Ok(count) => fastrand::choose_multiple(0..all.count(), count.min(all.count())),
        Err(_) if count.unsigned_abs() > MAX_REPEATS => {
            return Err(Error::request("value is out of range"));
        }
        Err(_) => (count..0).map_while(|_| fastrand::choice(0..all.count())).collect(),
    };
    let pairs = picks.iter().filter_map(|&index| all.nth(index));
    check_size(
        pairs.clone().map(|(name, value)| name.len() + if with_values { value.len() } else { 0 }),
    )?;
    let nests = with_values && out.protocol == Protocol::Resp3;
    out.array(picks.len() * if with_values && !nests { 2 } else { 1 });
    for (name, value) in pairs {
        nests.then(|| out.array(2));
        out.bulk(name);
        with_values.then(|| out.bulk(value));
    }
    Ok(())
}

/// From the top down, since a removal moves the last field into the gap.
fn scan(seen: &Seen, out: &mut Out) -> Result<()> {
    let (cursor, all) = (parse_cursor(&seen.args[2])? as usize, fields(seen)?);
    let mut range = 0..all.count();
    let filter = (!range.is_empty()).then(|| Filter::parse(seen.args, 2)).transpose()?;
    if let Some(filter) = filter.as_ref().filter(|_| all.count() > SMALL_HASH_FIELDS) {
        range.end = if cursor == 0 { range.end } else { cursor.min(range.end) };
        range.start = range.end.saturating_sub(filter.count);
    }
    out.array(2);
    out.bulk(range.start.to_string());
    let passes =
        |(name, _): &(&[u8], _)| filter.as_ref().is_some_and(|it| it.passes(name, Value::Nil));
    let pairs: Vec<_> = range.filter_map(|index| all.nth(index)).filter(passes).collect();
    out.array(pairs.len() * 2);
    pairs.into_iter().flat_map(<[_; 2]>::from).for_each(|bytes| out.bulk(bytes));
    Ok(())
}

fn set(args: Args, _: usize, _: Moment) -> Result<Op> {
    if !args.count().is_multiple_of(2) {
        return Err(wrong_arity(&excerpt(&args[0]).to_lowercase()));
    }
    let pairs = (2..args.count()).step_by(2).map(|at| (args.bytes(at), args.bytes(at + 1)));
    Ok(Op::SetFields { fields: pairs.collect(), only_new: false })
}
