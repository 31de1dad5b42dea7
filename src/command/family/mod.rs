//! The commands, a file for each family.

mod connection;
mod expiry;
mod hashes;
mod info;
mod introspection;
mod keys;
mod own;
mod server;
mod strings;

use super::table::Command;

pub const GET: &Command = &strings::COMMANDS[0];

/// With the group that COMMAND DOCS puts each in.
pub const FAMILIES: &[(&str, &[Command])] = &[
    ("string", strings::COMMANDS),
    ("hash", hashes::COMMANDS),
    ("generic", keys::COMMANDS),
    ("generic", expiry::COMMANDS),
    ("connection", connection::COMMANDS),
    ("server", server::COMMANDS),
    ("server", introspection::COMMANDS),
    ("module", own::COMMANDS),
];
