//! The handshake, and commands about the connection itself.

use subtle::ConstantTimeEq;

use super::info::REDIS_VERSION;
use crate::clock::Moment;
use crate::command::Client;
use crate::command::session::{Outcome, Turn};
use crate::command::table::{Command, Run, subcommand, unknown_subcommand, wrong_arity};
use crate::error::{Error, Result, excerpt};
use crate::plain::DATABASES;
use crate::resp::{Args, Protocol};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::new("ping [message]", -1, "Tests the connection.", Run::Server(ping)),
    Command::new("echo message", 2, "Returns the message.", Run::Server(echo)),
    Command::new("hello [protover] [AUTH username password] [SETNAME name]", -1,
        "Chooses the protocol version.", Run::Server(hello)).open_to_all(),
    Command::new("auth [username] password", -2, "Logs in.", Run::Server(auth)).open_to_all(),
    Command::new("select index", 2, "Chooses the database.", Run::Server(select)),
    Command::new("quit", -1, "Closes the connection.", Run::Server(quit)).open_to_all(),
    Command::new("client subcommand [argument ...]", -2, "Names and lists connections.", Run::Server(client)),
    Command::new("readonly", 1, "Does nothing: there are no replicas.", Run::Server(ok)),
    Command::new("readwrite", 1, "Does nothing: there are no replicas.", Run::Server(ok)),
];

pub(super) fn ok(turn: &mut Turn, _: Args) -> Outcome {
    turn.out().ok();
    Ok(())
}

fn ping(turn: &mut Turn, args: Args) -> Outcome {
    match args.count() {
        1 => turn.out().raw(b"+PONG\r\n"),
        2 => turn.out().bulk(&args[1]),
        _ => return Err(wrong_arity("ping").into()),
    }
    Ok(())
}

fn echo(turn: &mut Turn, args: Args) -> Outcome {
    turn.out().bulk(&args[1]);
    Ok(())
}

fn quit(turn: &mut Turn, args: Args) -> Outcome {
    turn.session.is_finished = true;
    ok(turn, args)
}

fn select(turn: &mut Turn, args: Args) -> Outcome {
    let db = usize::try_from(args.integer(1)?).ok().filter(|&db| db < DATABASES);
    turn.session.db = db.ok_or(Error::fixed("ERR DB index is out of range"))?;
    turn.session.client.profile.lock().db = turn.session.db;
    ok(turn, args)
}

fn log_in(turn: &mut Turn, user: &[u8], password: &[u8]) -> Result<()> {
    let expected = turn.service.password.as_ref();
    let is_right = expected.is_none_or(|expected| expected.as_bytes().ct_eq(password).into());
    if !is_right || user != b"default" {
        return Err(Error::fixed("WRONGPASS invalid username-password pair or user is disabled."));
    }
    turn.session.is_authenticated = true;
    Ok(())
}

fn auth(turn: &mut Turn, args: Args) -> Outcome {
    match args.count() {
        2 if turn.service.password.is_none() => Err(Error::fixed(
            "ERR AUTH <password> called without any password configured for the default user. \
             Are you sure your configuration is correct?",
        )),
        2 => log_in(turn, b"default", &args[1]),
        3 => log_in(turn, &args[1], &args[2]),
        _ => Err(Error::SYNTAX),
    }?;
    ok(turn, args)
}

fn hello(turn: &mut Turn, args: Args) -> Outcome {
    let protocol = match (args.count() > 1).then(|| args.integer(1)) {
        None => turn.out().protocol,
        Some(Ok(2)) => Protocol::Resp2,
        Some(Ok(3)) => Protocol::Resp3,
        Some(Ok(_)) => return Err(Error::fixed("NOPROTO unsupported protocol version").into()),
        Some(Err(_)) => {
            return Err(Error::request("Protocol version is not an integer or out of range").into());
        }
    };
    let (mut login, mut name, mut at) = (None, None, 2);
    while at < args.count() {
        if args.is(at, "auth") && at + 2 < args.count() {
            (login, at) = (Some((&args[at + 1], &args[at + 2])), at + 3);
        } else if args.is(at, "setname") && at + 1 < args.count() {
            (name, at) = (Some(label(&args[at + 1], "Client names")?), at + 2);
        } else {
            return Err(Error::request(format_args!(
                "Syntax error in HELLO option '{}'",
                excerpt(&args[at])
            ))
            .into());
        }
    }
    login.map_or(Ok(()), |(user, password)| log_in(turn, user, password))?;
    if !turn.session.is_authenticated {
        return Err(Error::fixed(
            "NOAUTH HELLO needs AUTH first, or its own AUTH <user> <pass> option",
        )
        .into());
    }
    let client = turn.session.client.clone();
    let mut profile = client.profile.lock();
    (profile.protocol, turn.out().protocol) = (protocol, protocol);
    name.into_iter().for_each(|name| profile.name = name);

    let out = turn.out();
    out.map(7);
    ["server", "redis", "version", REDIS_VERSION, "proto"].iter().for_each(|word| out.bulk(word));
    out.count(protocol as usize);
    out.bulk("id");
    out.count(client.id as usize);
    ["mode", "standalone", "role", "master", "modules"].iter().for_each(|word| out.bulk(word));
    out.array(0);
    Ok(())
}

/// CLIENT LIST separates its fields with spaces and its clients with newlines.
fn label(text: &[u8], what: &str) -> Result<String> {
    match text.iter().all(u8::is_ascii_graphic) {
        true => Ok(String::from_utf8_lossy(text).into_owned()),
        false => Err(Error::request(format_args!(
            "{what} cannot contain spaces, newlines or special characters."
        ))),
    }
}

fn client(turn: &mut Turn, args: Args) -> Outcome {
    let (client, now, name) = (turn.session.client.clone(), turn.now, subcommand(args));
    match (name.as_str(), args.count()) {
        ("id", 2) => turn.out().count(client.id as usize),
        ("getname", 2) => {
            let name = &client.profile.lock().name;
            turn.out().bulk_or_nil(Some(name.as_bytes()).filter(|name| !name.is_empty()));
        }
        ("setname", 3) => {
            client.profile.lock().name = label(&args[2], "Client names")?;
            turn.out().ok();
        }
        ("setinfo", 4) => {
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
        ("info", 2) => turn.out().verbatim(&describe(&client, now)),
        ("list", 2) => {
            let lines: String =
                turn.service.clients.list().iter().map(|it| describe(it, now)).collect();
            turn.out().verbatim(&lines);
        }
        ("id" | "getname" | "setname" | "setinfo" | "info" | "list", _) => {
            return Err(wrong_arity(&format!("client|{name}")).into());
        }
        _ => return Err(unknown_subcommand(args).into()),
    }
    Ok(())
}

fn describe(client: &Client, now: Moment) -> String {
    let Client { id, peer, local, .. } = client;
    let (age, profile) = (now.millis_since(client.connected) / 1000, client.profile.lock());
    format!(
        "id={id} addr={peer} laddr={local} name={} age={age} flags=N db={} user=default resp={} lib-name={} lib-ver={}\n",
        profile.name, profile.db, profile.protocol as u8, profile.library, profile.library_version,
    )
}
