//! What each Redis command means.
//!
//! Commands are rows of one [`table`]. A read is a function of the values that it finds, and a write
//! is an [`crate::op::Op`] for each key, so neither knows where a key lives; `read` and `write` do.
//!
//! Within a connection the effect is that of running commands one by one, though many may be in
//! flight: reads overlap with reads, and consecutive routed writes go as one run. A command that
//! could pass an earlier one stays in the read buffer until that one is answered.

mod clients;
mod family;
mod read;
mod replies;
mod session;
mod table;
mod write;

use std::sync::Arc;

pub use clients::{Client, Clients};
pub use session::{Progress, Session};

use crate::cache::Cache;
use crate::config::Limits;
use crate::plain::Keyspace;
use crate::stats::Stats;

/// What all connections share.
pub struct Service {
    pub cache: Arc<Cache>,
    pub plain: Arc<Keyspace>,
    pub stats: Arc<Stats>,
    pub clients: Clients,
    pub password: Option<String>,
    pub limits: Limits,
    pub port: u16,
    /// Tells a restarted server from the one before.
    pub run_id: u128,
}
