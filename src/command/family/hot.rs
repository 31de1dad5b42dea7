//! Counting the keys of sampled commands, and the two commands that report them.

use futures_util::FutureExt;

use crate::command::replies::Blocks;
use crate::command::session::{Outcome, Turn};
use crate::command::table::Command;
use crate::error::Error;
use crate::resp::Args;
use crate::route::Routed;
use crate::upstream::{Request, Via};

const DEFAULT_COUNT: i64 = 10;
const MAX_SAMPLED_KEYS: usize = 16;

pub(super) fn hotkeys(turn: &mut Turn, args: Args) -> Outcome {
    let count = match args.count() {
        1 => DEFAULT_COUNT,
        2 => args.integer(1)?,
        _ => return Err(Error::SYNTAX.into()),
    };
    let count = usize::try_from(count)
        .map_err(|_| Error::request("value is out of range, must be positive"))?;
    let mut ranking = turn.service.hot_keys.ranking(turn.session.db, turn.now);
    ranking.retain(|(key, _)| turn.user().may_see(key));
    ranking.truncate(count);
    let out = turn.out();
    out.array(ranking.len());
    for (key, uses) in ranking {
        out.array(2);
        out.bulk(&key);
        out.count(uses as usize);
    }
    Ok(())
}

impl Turn<'_> {
    #[cold]
    pub(in crate::command) fn sample(
        &self,
        command: Option<&'static Command>,
        args: Args,
        db: usize,
        weight: u64,
    ) {
        let Some(verb) = self.admit(command, args).ok().filter(|_| !args.is(0, "object")) else {
            return;
        };
        let positions = verb.key_positions(args);
        let step = positions.len().div_ceil(MAX_SAMPLED_KEYS).max(1);
        for key in positions
            .iter()
            .skip(fastrand::usize(..step))
            .step_by(step)
            .filter_map(|&at| args.get(at))
        {
            self.service.hot_keys.add(db, key, weight * step as u64, self.now);
        }
    }

    /// OBJECT FREQ, which `redis-cli --hotkeys` asks of every key and gives up on at the first error.
    /// So the samples answer where no LFU policy does. `None` leaves it to the built-in keyspace.
    pub(in crate::command) fn frequency(&mut self, args: Args) -> Option<Outcome> {
        let is_plain = self.service.cache.router.locate(self.session.db, &args[2]) == Routed::Plain;
        (!is_plain || self.service.upstream.is_some()).then(|| {
            self.wait_until_idle()?;
            let uses = self.service.hot_keys.uses(self.session.db, &args[2], self.now) as usize;
            if !is_plain {
                return Ok(self.out().count(uses));
            }
            self.refuse_own_key(&args[2])?;
            let upstream = self.upstream_for(self.session.db)?;
            let request = Request::of(upstream.slot(&args[2]), args.from(0));
            let response = upstream.route(Via::Shared, self.session.variant(), request).map(Ok);
            Ok(self.defer(Blocks::Everything, args, response, move |response, out| match response
                .last()
                .ok()
            {
                Err(error) if error.line().contains("LFU") => Ok(out.count(uses)),
                _ => Ok(out.raw(response.last().0)),
            }))
        })
    }
}
