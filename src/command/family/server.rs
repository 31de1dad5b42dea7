//! Commands about the whole server.

use super::connection::ok;
use super::info::info;
use crate::command::session::{Outcome, Turn};
use crate::command::table::{Command, Run, subcommand, unknown_subcommand, wrong_arity};
use crate::error::Error;
use crate::glob;
use crate::plain::DATABASES;
use crate::resp::Args;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("info [section ...]", -1, "Returns figures about the server.", Run::Server(info)),
    Command::new("flushdb [ASYNC|SYNC]", -1, "Empties this database's cache and plain keys; no row changes.",
        Run::Server(|turn, args| flush(turn, args, Some(turn.session.db)))),
    Command::new("flushall [ASYNC|SYNC]", -1, "Empties the cache and all plain keys; no row changes.",
        Run::Server(|turn, args| flush(turn, args, None))),
    Command::new("config GET parameter [parameter ...]", -2, "Returns settings under Redis's names.", Run::Server(config)),
    Command::new("cluster subcommand", -2, "Says that this is no cluster.",
        Run::Server(|_, _| Err(Error::request("This instance has cluster support disabled").into()))),
];

fn flush(turn: &mut Turn, args: Args, db: Option<usize>) -> Outcome {
    if args.count() > 1 + usize::from(args.is(1, "async") || args.is(1, "sync")) {
        return Err(Error::SYNTAX.into());
    }
    turn.service.cache.flush(db);
    turn.service.plain.flush(db);
    ok(turn, args)
}

fn config(turn: &mut Turn, args: Args) -> Outcome {
    match (subcommand(args).as_str(), args.count()) {
        ("get", 2) => return Err(wrong_arity("config|get").into()),
        ("get", _) => {}
        _ => return Err(unknown_subcommand(args).into()),
    }
    let service = turn.service;
    let mut settings = vec![
        ("databases", DATABASES.to_string()),
        ("port", service.port.to_string()),
        ("maxclients", service.limits.clients.to_string()),
        ("proto-max-bulk-len", service.limits.request.to_string()),
        ("maxmemory", service.plain.limit_bytes().to_string()),
        ("maxmemory-policy", "noeviction".into()),
        ("timeout", "0".into()),
        ("save", String::new()),
        ("appendonly", "no".into()),
    ];
    let is_asked = |name: &str| {
        args.from(2).any(|it| glob::matches(&it.to_ascii_lowercase(), name.as_bytes()))
    };
    settings.retain(|(name, _)| is_asked(name));
    turn.out().map(settings.len());
    for (name, value) in settings {
        turn.out().bulk(name);
        turn.out().bulk(value);
    }
    Ok(())
}
