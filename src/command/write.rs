//! Sending each of a write's ops to where its key lives.

use std::sync::Arc;

use smallvec::SmallVec;

use super::read::{Held, await_loads};
use super::replies::Blocks;
use super::session::{Halt, Outcome, Turn};
use super::table::{Command, Keys, WriteReply, Writing, wrong_arity};
use crate::cache::{Cache, MAX_BATCH_STEPS, Write};
use crate::clock::Moment;
use crate::error::{Error, Result};
use crate::key::{Key, Place};
use crate::op::{Answer, Op};
use crate::plain::Keyspace;
use crate::resp::{Args, Out};
use crate::route::Routed;
use crate::sql::Step;
use crate::value::Found;

/// A command's ops, by what they come to.
#[derive(Default)]
struct Sorted<'k> {
    plain: SmallVec<[(&'k [u8], Op); 1]>,
    /// For the database.
    steps: Vec<Step>,
    evictions: Vec<Place>,
}

impl Turn<'_> {
    pub fn write(
        &mut self,
        command: &Command,
        writing: Writing,
        args: Args,
        first: Routed,
    ) -> Outcome {
        let replies = &self.session.replies;
        let may_extend_run = replies.has_only(Blocks::AllButItsRun)
            && replies.pending(Blocks::AllButItsRun) == self.session.run.len()
            && self.session.run.len() < MAX_BATCH_STEPS;
        if !may_extend_run {
            return Err(Halt::Wait);
        }
        if command.keys == Keys::Pairs && args.count().is_multiple_of(2) {
            return Err(wrong_arity(command.name).into());
        }
        let (router, mut sorted) = (&self.service.cache.router, Sorted::default());
        for position in command.key_positions(args) {
            let (key, op) = (&args[position], (writing.op)(args, position, self.now)?);
            match if position == 1 { first } else { router.locate(self.session.db, key) } {
                Routed::Plain => sorted.plain.push((key, op)),
                Routed::Mistyped(route) => match op {
                    Op::Delete => {}
                    Op::Expire { .. } => return self.answer(&op.decide(Found::NIL)?.answer),
                    _ => return Err(router.route(route).mistyped(key).into()),
                },
                Routed::At(place) => match (router.route(place.route), &op) {
                    (route, Op::Delete) if !route.powers.deletes => sorted.evictions.push(place),
                    (route, Op::Expire { .. }) if !route.powers.changes_rows() => {
                        return self.shorten_life(place, key, op);
                    }
                    (route, _) => {
                        route.permits(&op)?;
                        sorted.steps.push(Step { key: Key { place, text: key.into() }, op });
                    }
                },
            }
        }
        if sorted.steps.is_empty() {
            self.write_here(&sorted, writing.reply)
        } else {
            self.write_through(sorted, writing.reply)
        }
    }

    fn answer(&mut self, answer: &Answer) -> Outcome {
        self.out().answer(answer);
        Ok(())
    }

    fn write_here(&mut self, sorted: &Sorted, reply: WriteReply) -> Outcome {
        self.wait_until_idle()?;
        let (service, db) = (self.service, self.session.db);
        let answer =
            apply(&service.cache, &service.plain, db, &sorted.plain, &sorted.evictions, self.now)?;
        reply.write(answer.into_iter(), self.out());
        Ok(())
    }

    fn write_through(&mut self, sorted: Sorted, reply: WriteReply) -> Outcome {
        let is_mixed = !sorted.plain.is_empty() || !sorted.evictions.is_empty();
        if is_mixed && reply != WriteReply::Sum {
            return Err(Error::request("routed and plain keys cannot be written together").into());
        }
        if is_mixed {
            self.wait_until_idle()?;
        }
        let cache = self.service.cache.clone();
        let write = Write::new(sorted.steps, cache.deadline(self.now));
        self.session.run.push(write.clone());
        // The rest of a DEL follows its rows, so that a failure changes nothing.
        let rest: Option<(Arc<Keyspace>, Vec<_>)> = is_mixed.then(|| {
            (
                self.service.plain.clone(),
                sorted.plain.into_iter().map(|(key, op)| (key.to_vec(), op)).collect(),
            )
        });
        let (db, evictions) = (self.session.db, sorted.evictions);
        let work = async move {
            let mut answers = cache.written(&write).await?;
            if let Some((keyspace, plain)) = rest {
                answers.extend(apply(
                    &cache,
                    &keyspace,
                    db,
                    &plain,
                    &evictions,
                    cache.clock.now(),
                )?);
            }
            Ok(answers)
        };
        let blocks = if is_mixed { Blocks::Everything } else { Blocks::AllButItsRun };
        self.defer(blocks, 0, work, move |answers, out| {
            reply.write(answers.into_iter(), out);
            Ok(())
        });
        Ok(())
    }

    /// On a read-only route, a new deadline applies to the cached entry, and can only be earlier.
    fn shorten_life(&mut self, place: Place, key: &[u8], op: Op) -> Outcome {
        self.wait_until_idle()?;
        let (held, bytes) = self.hold([(key, Routed::At(place))].into_iter())?;
        let cache = self.service.cache.clone();
        let deadline = cache.deadline(self.now);
        self.defer(
            Blocks::Everything,
            bytes,
            await_loads(cache, held, deadline),
            move |(held, _), out| {
                let decision = op.decide(held[0].found())?;
                match (&held[0], decision.deadline, decision.answer) {
                    // PERSIST, which has nothing to do here.
                    (_, Some(Moment::NEVER), Answer::Integer(_)) => out.integer(0),
                    (Held::Entry(entry), Some(deadline), answer) => {
                        entry.expire_by(deadline);
                        out.answer(&answer);
                    }
                    (.., answer) => out.answer(&answer),
                }
                Ok(())
            },
        );
        Ok(())
    }
}

/// Runs the ops that need no database.
fn apply(
    cache: &Cache,
    keyspace: &Keyspace,
    db: usize,
    plain: &[(impl AsRef<[u8]>, Op)],
    evictions: &[Place],
    now: Moment,
) -> Result<SmallVec<[Answer; 1]>> {
    if plain.iter().any(|(_, op)| op.may_grow()) {
        keyspace.make_room()?;
    }
    let run = || plain.iter().map(|(key, op)| keyspace.apply(db, key.as_ref(), op, now)).collect();
    let answers: Result<SmallVec<_>> = match plain {
        [] | [_] => run(),
        _ => keyspace.atomically(plain.iter().map(|(key, _)| key.as_ref()), run),
    };
    let mut answers = answers?;
    answers.extend(evictions.iter().map(|&place| Answer::Integer(cache.evict(place, now).into())));
    Ok(answers)
}

impl WriteReply {
    fn write(self, mut answers: impl Iterator<Item = Answer>, out: &mut Out) {
        let number = |answer| if let Answer::Integer(number) = answer { number } else { 0 };
        match self {
            WriteReply::Own => out.answer(&answers.next().unwrap_or(Answer::Nil)),
            WriteReply::Ok => out.ok(),
            WriteReply::Sum => out.integer(answers.map(number).sum()),
        }
    }
}
