//! The Redis protocol: bytes to commands, and replies to bytes.

mod args;
mod inbox;
mod inline;
mod out;

pub use args::{Args, OwnedArgs};
pub use inbox::Inbox;
pub use out::{Out, Protocol};
