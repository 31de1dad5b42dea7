//! Error replies.

use std::borrow::Cow;
use std::fmt::Display;

pub type Result<T> = std::result::Result<T, Error>;

/// The text of an error reply, code included.
///
/// Clients resend writes on many of Redis's own codes, so a failure of ours is `ERR` or `DBERR`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(Cow<'static, str>);

impl Error {
    pub const SYNTAX: Error = Error::fixed("ERR syntax error");
    pub const NOT_INTEGER: Error = Error::fixed("ERR value is not an integer or out of range");
    pub const WRONG_TYPE: Error =
        Error::fixed("WRONGTYPE Operation against a key holding the wrong kind of value");

    pub const fn fixed(line: &'static str) -> Error {
        Error(Cow::Borrowed(line))
    }

    /// The client asked for something that cannot be done.
    pub fn request(cause: impl Display) -> Error {
        Error(format!("ERR {cause}").into())
    }

    /// The database failed, or holds something that the route cannot serve.
    pub fn database(cause: impl Display) -> Error {
        Error(format!("DBERR {cause}").into())
    }

    pub fn denied(cause: impl Display) -> Error {
        Error(format!("NOPERM {cause}").into())
    }

    pub fn aborted(cause: &Error) -> Error {
        Error(
            format!(
                "EXECABORT Transaction discarded because of: {}",
                cause.0.trim_start_matches("ERR ")
            )
            .into(),
        )
    }

    /// The upstream Redis said so.
    pub fn relayed(line: &[u8]) -> Error {
        Error(String::from_utf8_lossy(line).into_owned().into())
    }

    pub fn line(&self) -> &str {
        &self.0
    }
}

/// A client's bytes, short and on one line, for quoting in a message. As in Redis, they end at a NUL.
pub fn excerpt(bytes: &[u8]) -> String {
    const MAX_BYTES: usize = 128;
    let end = bytes.iter().take(MAX_BYTES).take_while(|&&byte| byte != 0).count();
    String::from_utf8_lossy(&bytes[..end]).replace(char::is_control, " ")
}
