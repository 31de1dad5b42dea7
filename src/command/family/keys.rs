//! Commands on keys of any type.

use crate::command::table::{Command, Keys, Run, Seen, WriteReply, Writing};
use crate::error::Result;
use crate::op::Op;
use crate::resp::Out;

const DELETE: Run = Run::Write(Writing { op: |_, _, _| Ok(Op::Delete), reply: WriteReply::Sum });

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("del key [key ...]", -2, "Removes keys.", DELETE).keys(Keys::All),
    Command::new("unlink key [key ...]", -2, "Removes keys.", DELETE).keys(Keys::All),
    Command::new("exists key [key ...]", -2, "Counts the keys that exist.", Run::Read(exists)).keys(Keys::All),
    Command::new("touch key [key ...]", -2, "Counts the keys that exist.", Run::Read(exists)).keys(Keys::All),
    Command::new("type key", 2, "Returns a key's type.", Run::Read(type_name)),
];

fn exists(seen: &Seen, out: &mut Out) -> Result<()> {
    out.count(seen.found.iter().filter(|found| found.value.exists()).count());
    Ok(())
}

fn type_name(seen: &Seen, out: &mut Out) -> Result<()> {
    out.status(seen.found[0].value.type_name());
    Ok(())
}
