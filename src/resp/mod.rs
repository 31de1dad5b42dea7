//! The Redis protocol: bytes to commands, and replies to bytes.

mod args;
mod inbox;
mod inline;
mod out;
mod raw;

pub use args::{Args, OwnedArgs};
pub use inbox::Inbox;
pub use out::{Out, Protocol};
pub use raw::{Malformed, Raw, Scanner};
