//! CLIENT.

use std::sync::Arc;

use super::connection::label;
use super::tracking;
use crate::clock::Moment;
use crate::command::Client;
use crate::command::session::{Outcome, Turn};
use crate::command::table::{Command, Run, subcommand};
use crate::error::{Error, Result, excerpt};
use crate::resp::Args;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("client ID|INFO|GETNAME|SETNAME|SETINFO|LIST|KILL|TRACKING|CACHING|GETREDIR|TRACKINGINFO [argument ...]", -2,
        "Names, lists and closes connections, and tracks what they cache.", Run::Server(client)).subcommands(&[
        ("id", 2), ("info", 2), ("getname", 2), ("setname", 3), ("setinfo", 4), ("no-evict", 3), ("list", -2), ("kill", -3),
        ("tracking", -3), ("caching", 3), ("getredir", 2), ("trackinginfo", 2),
    ]),
];

fn client(turn: &mut Turn, args: Args) -> Outcome {
    let (client, now, name) = (turn.session.client.clone(), turn.now, subcommand(args));
    match name.as_str() {
        "id" => turn.out().count(client.id as usize),
        "getname" => {
            let name = &client.profile.lock().name;
            turn.out().bulk_or_nil(Some(name.as_bytes()).filter(|name| !name.is_empty()));
        }
        "setname" => {
            client.profile.lock().name = label(&args[2], "Client names")?;
            turn.out().ok();
        }
        "setinfo" => {
            let (value, mut profile) =
                (label(&args[3], &excerpt(&args[2]))?, client.profile.lock());
            match &excerpt(&args[2]) {
                _ if args.is(2, "lib-name") => profile.library = value,
                _ if args.is(2, "lib-ver") => profile.library_version = value,
                other => {
                    return Err(
                        Error::request(format_args!("Unrecognized option '{other}'")).into()
                    );
                }
            }
            turn.out().ok();
        }
        "tracking" => return tracking::tracking(turn, args),
        "caching" => return tracking::caching(turn, args),
        "getredir" => {
            let id = tracking::redirect_id(turn);
            turn.out().integer(id);
        }
        "trackinginfo" => tracking::describe(turn),
        // No client is ever evicted.
        "no-evict" => turn.out().ok(),
        "info" => {
            turn.publish_profile("client|info");
            turn.out().verbatim(&describe(&client, now));
        }
        _ if !turn.user().is_unrestricted() => {
            return Err(turn.user().refusal(&format!("client|{name}")).into());
        }
        "list" => list(turn, args)?,
        _ => kill(turn, args)?,
    }
    Ok(())
}

fn list(turn: &mut Turn, args: Args) -> Result<()> {
    turn.publish_profile("client|list");
    let mut clients = turn.service.clients.list();
    if args.is(2, "id") && args.count() > 3 {
        let ids = (3..args.count()).map(|at| args.integer(at)).collect::<Result<Vec<_>>>()?;
        clients.retain(|client| ids.contains(&(client.id as i64)));
    } else {
        narrow(&mut clients, args, turn.now)?;
    }
    let lines: String = clients.iter().map(|client| describe(client, turn.now)).collect();
    turn.out().verbatim(&lines);
    Ok(())
}

fn kill(turn: &mut Turn, args: Args) -> Result<()> {
    let (mut clients, own_id) = (turn.service.clients.list(), turn.session.client.id);
    if args.count() == 3 {
        clients.retain(|client| client.peer.to_string().as_bytes() == &args[2]);
        clients.first().ok_or(Error::fixed("ERR No such client"))?;
        turn.out().ok();
    } else {
        narrow(&mut clients, args, turn.now)?;
        let spares_self =
            !(2..args.count()).any(|at| args.is(at, "skipme") && args.is(at + 1, "no"));
        clients.retain(|client| !spares_self || client.id != own_id);
        turn.out().count(clients.len());
    }
    for client in clients {
        if client.id == own_id { turn.session.is_finished = true } else { client.kill() }
    }
    Ok(())
}

/// Keeps the clients that pass each filter and value from word 2 on.
fn narrow(clients: &mut Vec<Arc<Client>>, args: Args, now: Moment) -> Result<()> {
    for at in (2..args.count()).step_by(2) {
        let value = excerpt(args.get(at + 1).ok_or(Error::SYNTAX)?);
        let passes: &dyn Fn(&Client) -> bool = match excerpt(&args[at]).to_lowercase().as_str() {
            "id" => &|client| value == client.id.to_string(),
            "addr" => &|client| value == client.peer.to_string(),
            "laddr" => &|client| value == client.local.to_string(),
            "user" => &|client| value == client.profile.lock().user,
            "type" => &|client| {
                args.is(
                    at + 1,
                    if client.profile.lock().is_subscribed { "pubsub" } else { "normal" },
                )
            },
            "maxage" => &|client| {
                value.parse().is_ok_and(|age: u64| now.millis_since(client.connected) / 1000 >= age)
            },
            "skipme" => &|_| true,
            _ => return Err(Error::SYNTAX),
        };
        clients.retain(|client| passes(client));
    }
    Ok(())
}

/// Clients expect Redis's buffer sizes to be there, though they mean nothing here.
fn describe(client: &Client, now: Moment) -> String {
    let (Client { id, peer, local, .. }, profile) = (client, client.profile.lock());
    let seconds = |since: Moment| now.millis_since(since.max(client.connected)) / 1000;
    format!(
        "id={id} addr={peer} laddr={local} fd=-1 name={} age={} idle={} flags={} db={} sub={} psub=0 ssub=0 multi=-1 \
         qbuf=0 qbuf-free=0 argv-mem=0 multi-mem=0 obl=0 oll=0 omem=0 tot-mem=0 events=r cmd={} user={} resp={} \
         lib-name={} lib-ver={}\n",
        profile.name,
        seconds(client.connected),
        seconds(Moment(profile.active_ms)),
        match (profile.is_subscribed, profile.is_tracking) {
            (true, true) => "Pt",
            (true, false) => "P",
            (false, true) => "t",
            (false, false) => "N",
        },
        profile.db,
        u8::from(profile.is_subscribed),
        profile.command,
        profile.user,
        profile.protocol as u8,
        profile.library,
        profile.library_version,
    )
}
