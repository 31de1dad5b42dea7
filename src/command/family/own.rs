//! Forebay's own commands.

use crate::command::session::{Outcome, Turn};
use crate::command::table::{Access, Command, Keys, Run};
use crate::resp::Args;
use crate::route::Routed;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("forebay.evict key [key ...]", -2, "Drops routed keys from the cache, and counts those that were cached.",
        Run::Server(evict)).keys(Keys::All).access(Access::Writes),
];

fn evict(turn: &mut Turn, args: Args) -> Outcome {
    let (cache, db, now) = (&turn.service.cache, turn.session.db, turn.now);
    let was_cached = |key: &&[u8]| matches!(cache.router.locate(db, key), Routed::At(place) if cache.evict(place, now));
    let count = args.from(1).filter(was_cached).count();
    turn.out().count(count);
    Ok(())
}
