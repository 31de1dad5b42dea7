//! COMMAND, from which redis-cli builds its help and some clients learn where keys stand.

use futures_util::FutureExt;

use crate::command::replies::Blocks;
use crate::command::session::{Outcome, Turn};
use crate::command::table::{self, Access, Command, Keys, Run, subcommand, unknown_subcommand};
use crate::error::Error;
use crate::resp::{Args, Out, OwnedArgs};
use crate::upstream::{Request, Variant, Via};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("command [COUNT|LIST|INFO name ...|DOCS name ...]", -1, "Describes the commands.", Run::Server(command))
        .asks_upstream(),
];

fn command(turn: &mut Turn, args: Args) -> Outcome {
    let asks_for_ours = args.from(2).any(|name| name.to_ascii_lowercase().starts_with(b"forebay."));
    let Some(upstream) = turn.service.upstream.as_ref().filter(|_| !asks_for_ours) else {
        return own_command(turn, args);
    };
    let is_docs = args.count() == 2 && args.is(1, "docs");
    let variant = Variant { db: 0, ..turn.session.variant() };
    let response = upstream.route(Via::Shared, variant, Request::of(None, args.from(0)));
    turn.defer(Blocks::Everything, args, response.map(Ok), move |response, out| {
        let (theirs, ours) = (response.last().ok()?, super::own::COMMANDS);
        if !is_docs {
            return Ok(out.raw(theirs.0));
        }
        out.map(theirs.items().count() / 2 + ours.len());
        theirs.items().for_each(|item| out.raw(item.0));
        Ok(ours.iter().for_each(|command| document("module", command, out)))
    });
    Ok(())
}

fn own_command(turn: &mut Turn, args: Args) -> Outcome {
    let out = turn.out();
    let mut chosen: Vec<_> = table::all().map(Some).collect();
    if args.count() > 2 {
        chosen =
            (2..args.count()).map(|at| table::all().find(|(_, it)| args.is(at, it.name))).collect();
    }
    match subcommand(args).as_str() {
        "count" => out.count(table::all().count()),
        "list" => {
            out.array(table::all().count());
            table::all().for_each(|(_, command)| out.bulk(command.name));
        }
        name if name == "info" || args.count() == 1 => {
            out.array(chosen.len());
            for found in chosen {
                match found {
                    Some((_, command)) => describe(command, out),
                    None => out.nil(),
                }
            }
        }
        "getkeys" if args.count() > 2 => {
            let inner: OwnedArgs = args.from(2).collect();
            let (inner, invalid) = (inner.view(), Error::fixed("ERR Invalid command specified"));
            let command = table::find(inner, false)
                .filter(|it| it.check_arity(inner).is_ok())
                .ok_or(invalid)?;
            out.array(command.key_positions(inner).len());
            command.key_positions(inner).for_each(|at| out.bulk(&inner[at]));
        }
        "docs" => {
            out.map(chosen.iter().flatten().count());
            chosen.into_iter().flatten().for_each(|(group, command)| document(group, command, out));
        }
        _ => return Err(unknown_subcommand(args).into()),
    }
    Ok(())
}

fn describe(command: &Command, out: &mut Out) {
    let (flag, category) = match command.run {
        Run::Read(_) => ("readonly", "@read"),
        Run::Plain(_) if command.access == Access::Reads => ("readonly", "@read"),
        Run::Write(_) | Run::Plain(_) => ("write", "@write"),
        Run::Server(_) => (if command.is_open_to_all { "no_auth" } else { "stale" }, "@connection"),
    };
    let first_last_step = match command.keys {
        Keys::None => [0, 0, 0],
        Keys::One => [1, 1, 1],
        Keys::Two => [1, 2, 1],
        Keys::Second => [2, 2, 1],
        Keys::All => [1, -1, 1],
        Keys::Pairs => [1, -1, 2],
    };
    out.array(10);
    out.bulk(command.name);
    out.integer(command.arity.into());
    out.set(1);
    out.status(flag);
    first_last_step.into_iter().for_each(|number| out.integer(number));
    out.set(1);
    out.status(category);
    // Tips, key specifications and subcommands.
    (0..3).for_each(|_| out.set(0));
}

fn document(group: &str, command: &Command, out: &mut Out) {
    let arguments = arguments(command.syntax);
    out.bulk(command.name);
    out.map(3 + usize::from(!arguments.is_empty()));
    ["summary", command.summary, "since", "1.0.0", "group", group]
        .iter()
        .for_each(|it| out.bulk(it));
    if arguments.is_empty() {
        return;
    }
    out.bulk("arguments");
    out.array(arguments.len());
    for (text, is_optional) in arguments {
        out.map(2 + usize::from(is_optional));
        ["name", text, "type", if text == "key" { "key" } else { "string" }]
            .iter()
            .for_each(|it| out.bulk(it));
        if is_optional {
            out.bulk("flags");
            out.set(1);
            out.status("optional");
        }
    }
}

/// Each word or bracketed group, and whether it was bracketed.
fn arguments(syntax: &str) -> Vec<(&str, bool)> {
    let mut arguments = Vec::new();
    for (piece, is_optional) in syntax.split(['[', ']']).zip([false, true].into_iter().cycle()) {
        let texts = piece.split(|next| next == ' ' && !is_optional).filter(|text| !text.is_empty());
        arguments.extend(texts.map(|text| (text, is_optional)));
    }
    arguments
}
