//! Hashes.

use super::strings::bulks;
use crate::clock::Moment;
use crate::command::table::{Command, Run, Seen, WriteReply, Writing, write, wrong_arity};
use crate::error::{Result, excerpt};
use crate::op::Op;
use crate::resp::{Args, Out};
use crate::value::Fields;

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

fn set(args: Args, _: usize, _: Moment) -> Result<Op> {
    if !args.count().is_multiple_of(2) {
        return Err(wrong_arity(&excerpt(&args[0]).to_lowercase()));
    }
    let pairs = (2..args.count()).step_by(2).map(|at| (args.bytes(at), args.bytes(at + 1)));
    Ok(Op::SetFields { fields: pairs.collect(), only_new: false })
}
