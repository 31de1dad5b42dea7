//! Forebay's own commands.

use tokio::time::timeout;

use crate::command::replies::Blocks;
use crate::command::session::{Outcome, Turn};
use crate::command::table::{Access, Command, Keys, Run};
use crate::error::Error;
use crate::resp::Args;
use crate::route::Routed;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("forebay.evict key [key ...]", -2, "Drops routed keys from the cache, and counts those that were cached.",
        Run::Server(evict)).keys(Keys::All).access(Access::Writes),
    Command::new("forebay.sync", 1, "Waits until all that is committed in SQL shows through this proxy.", Run::Server(sync)),
];

fn sync(turn: &mut Turn, args: Args) -> Outcome {
    let (feed, cache) = (turn.service.feed.clone(), turn.service.cache.clone());
    let work = async move {
        feed.sync(cache.timeout).await?;
        let deleted = timeout(cache.timeout, cache.asides.confirmed()).await;
        deleted.map_err(|_| Error::request("the keys of an aside route are not deleted yet"))
    };
    turn.defer(Blocks::Everything, args, work, |(), out| Ok(out.ok()));
    Ok(())
}

fn evict(turn: &mut Turn, args: Args) -> Outcome {
    let (cache, db, now) = (&turn.service.cache, turn.session.db, turn.now);
    let was_cached = |key: &&[u8]| matches!(cache.router.locate(db, key), Routed::At(place) if cache.evict(place, key, now));
    let count = args.from(1).filter(was_cached).count();
    turn.out().count(count);
    Ok(())
}
