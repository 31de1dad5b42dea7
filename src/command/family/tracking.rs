//! CLIENT TRACKING, CACHING, GETREDIR and TRACKINGINFO.

use tokio::time::timeout;

use super::connection::ok;
use crate::command::replies::Blocks;
use crate::command::session::{Outcome, Turn};
use crate::command::tracking::Mode;
use crate::error::{Error, Result, excerpt};
use crate::key::KeyText;
use crate::resp::Args;
use crate::tracking::{Tracker, UPSTREAM_WAIT};

const MAX_PREFIXES: usize = 1024;
const MAX_PREFIX_BYTES: usize = 4096;

#[derive(Default)]
struct Options {
    redirect: Option<u64>,
    is_broadcast: bool,
    prefixes: Vec<KeyText>,
    opts_in: bool,
    opts_out: bool,
    skips_own: bool,
}

const NO_SUCH_CLIENT: Error = Error::fixed("ERR The client ID you want redirect to does not exist");

impl Options {
    fn parse(args: Args) -> Result<Options> {
        let (mut options, mut positions) = (Options::default(), 3..args.count());
        while let Some(at) = positions.next() {
            match excerpt(&args[at]).to_lowercase().as_str() {
                "bcast" => options.is_broadcast = true,
                "optin" => options.opts_in = true,
                "optout" => options.opts_out = true,
                "noloop" => options.skips_own = true,
                "prefix" => {
                    options.prefixes.push(args[positions.next().ok_or(Error::SYNTAX)?].into())
                }
                "redirect" => {
                    let id = args.integer(positions.next().ok_or(Error::SYNTAX)?)?;
                    if options.redirect.replace(id as u64).is_some() {
                        return Err(Error::request(
                            "A client can only redirect to a single other client",
                        ));
                    }
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }

    /// The mode that follows `current`.
    fn apply(self, current: Option<&Mode>) -> Result<Mode> {
        let Options { redirect, is_broadcast, opts_in, opts_out, skips_own, .. } = self;
        let choice = (opts_in || opts_out).then_some(opts_in);
        let switching = |what: &str| {
            format!(
                "You can't switch {what} before disabling tracking for this client, and then re-enabling it with a different mode."
            )
        };
        let refusal = match current {
            _ if !is_broadcast && !self.prefixes.is_empty() => {
                "PREFIX option requires BCAST mode to be enabled".into()
            }
            Some(mode) if mode.prefixes.is_empty() == is_broadcast => {
                switching("BCAST mode on/off")
            }
            _ if is_broadcast && choice.is_some() => {
                "OPTIN and OPTOUT are not compatible with BCAST".into()
            }
            _ if opts_in && opts_out => "You can't specify both OPTIN mode and OPTOUT mode".into(),
            Some(mode) if mode.choice.zip(choice).is_some_and(|(old, new)| old != new) => {
                switching("OPTIN/OPTOUT mode")
            }
            _ => {
                let prefixes = self.prefixes_after(current.map_or(&[], |mode| &mode.prefixes))?;
                return Ok(Mode { redirect, prefixes, choice, has_chosen: false, skips_own });
            }
        };
        Err(Error::request(refusal))
    }

    fn prefixes_after(self, existing: &[KeyText]) -> Result<Vec<KeyText>> {
        let mut all = existing.to_vec();
        if all.len() + self.prefixes.len() > MAX_PREFIXES
            || self.prefixes.iter().any(|it| it.len() > MAX_PREFIX_BYTES)
        {
            return Err(Error::request(format_args!(
                "a client can have {MAX_PREFIXES} prefixes, of {MAX_PREFIX_BYTES} bytes each"
            )));
        }
        for (index, prefix) in self.prefixes.iter().enumerate() {
            for (others, kind) in
                [(existing, "an existing"), (&self.prefixes[index + 1..], "another provided")]
            {
                if let Some(other) =
                    others.iter().find(|it| it.starts_with(prefix) || prefix.starts_with(it))
                {
                    return Err(Error::request(format_args!(
                        "Prefix '{}' overlaps with {kind} prefix '{}'. Prefixes for a single client must not overlap.",
                        excerpt(prefix),
                        excerpt(other)
                    )));
                }
            }
        }
        if self.is_broadcast && self.prefixes.is_empty() && !all.contains(&KeyText::new()) {
            all.push(KeyText::new());
        }
        all.extend(self.prefixes);
        all.sort();
        Ok(all)
    }
}

pub fn tracking(turn: &mut Turn, args: Args) -> Outcome {
    let options = Options::parse(args)?;
    let redirect = options.redirect.map(|id| turn.service.clients.get(id).ok_or(NO_SUCH_CLIENT));
    let redirect = redirect.transpose()?.map(|other| (other.id, other.mailbox.clone()));
    if args.is(2, "off") {
        turn.session.stop_tracking();
        return ok(turn, args);
    } else if !args.is(2, "on") {
        return Err(Error::SYNTAX.into());
    }
    let (mode, user) = (options.apply(turn.session.tracking.as_ref())?, turn.user().clone());
    let (tracking, client) = (&turn.service.cache.tracking, &turn.session.client);
    let tracker = Tracker {
        mailbox: client.mailbox.clone(),
        redirect,
        prefixes: mode.prefixes.clone(),
        may_see: Box::new(move |key| user.may_see(key)),
    };
    tracking.set_tracker(client.id, Some(tracker));
    client.profile.lock().is_tracking = true;
    (turn.session.tracking, turn.is_ordinary) = (Some(mode), false);
    if turn.service.upstream.is_none() || turn.is_in_transaction {
        return ok(turn, args);
    }
    let mut hears = tracking.hears_upstream.subscribe();
    let work = async move { Ok(timeout(UPSTREAM_WAIT, hears.wait_for(|&it| it)).await.is_ok()) };
    turn.defer(Blocks::Everything, args, work, |_, out| Ok(out.ok()));
    Ok(())
}

pub fn caching(turn: &mut Turn, args: Args) -> Outcome {
    let mode = turn.session.tracking.as_mut().ok_or(Error::fixed(
        "ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled",
    ))?;
    let (choice, word, needed) = match () {
        () if args.is(2, "yes") => (true, "YES", "OPTIN"),
        () if args.is(2, "no") => (false, "NO", "OPTOUT"),
        () => return Err(Error::SYNTAX.into()),
    };
    if mode.choice != Some(choice) {
        return Err(Error::request(format_args!(
            "CLIENT CACHING {word} is only valid when tracking is enabled in {needed} mode."
        ))
        .into());
    }
    mode.has_chosen = true;
    ok(turn, args)
}

/// -1 with no tracking, and 0 with no redirect.
pub fn redirect_id(turn: &Turn) -> i64 {
    turn.session.tracking.as_ref().map_or(-1, |mode| mode.redirect.unwrap_or(0) as i64)
}

pub fn describe(turn: &mut Turn) {
    let (is_on, redirect) = (turn.session.tracking.is_some(), redirect_id(turn));
    let mode = turn.session.tracking.clone().unwrap_or_default();
    let flags = [
        (if is_on { "on" } else { "off" }, true),
        ("bcast", !mode.prefixes.is_empty()),
        ("optin", mode.choice == Some(true)),
        ("optout", mode.choice == Some(false)),
        (if mode.choice == Some(true) { "caching-yes" } else { "caching-no" }, mode.has_chosen),
        ("noloop", mode.skips_own),
        ("broken_redirect", mode.redirect.is_some_and(|id| turn.service.clients.get(id).is_none())),
    ];
    let (flags, out) = (flags.iter().filter(|(_, is_set)| *is_set), turn.out());
    out.map(3);
    out.bulk("flags");
    out.set(flags.clone().count());
    flags.for_each(|(name, _)| out.bulk(name));
    out.bulk("redirect");
    out.integer(redirect);
    out.bulk("prefixes");
    out.array(mode.prefixes.len());
    mode.prefixes.iter().for_each(|prefix| out.bulk(prefix));
}
