//! What members say to each other in the log. A change here is a new [`VERSION`].

use serde::{Deserialize, Serialize};

/// Of all that a fleet keeps in Redis.
pub const VERSION: &str = "1";

/// Tells one set of routes from another.
pub type ConfigId = u64;

/// A route by its place in the sender's configuration, and a key by its bytes.
#[derive(Serialize, Deserialize)]
pub enum Target {
    Key(u16, Vec<u8>),
    Irregular(u16),
    Route(u16),
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Open until its id comes again with nothing.
    Fence {
        config: ConfigId,
        targets: Vec<Target>,
        transaction: String,
    },
    /// A change that is visible, and gone from the shared tier.
    Evict {
        config: ConfigId,
        targets: Vec<Target>,
        is_awaited: bool,
    },
    Shorten {
        config: ConfigId,
        target: Target,
        life_ms: u64,
    },
    /// The shared tier's earlier entries for this route count no more.
    Generation(u16),
    Routes(ConfigId, Manifest),
    /// No lease of an earlier epoch is left.
    Mature,
    /// Every commit that was visible at this time of Redis's has been evicted.
    Beat {
        config: ConfigId,
        proven_ms: u64,
        covered: Vec<u16>,
        fed: Vec<u16>,
        lost: Vec<u16>,
    },
    NoFeed,
    Ask(Ask),
    Answer(Vec<Ask>),
}

/// For a mark of the feed.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ask {
    pub number: u64,
    /// It is for the member that has just stopped leading.
    pub is_handover: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub routes: Vec<Listed>,
    pub plain: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub fingerprint: u64,
    pub db: usize,
    /// `None` on an aside route, whose keys are plain.
    pub pattern: Option<String>,
}

/// One step of a call to the log.
#[derive(Clone)]
pub struct Op {
    pub verb: &'static str,
    pub id: String,
    pub payload: Vec<u8>,
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("it has only plain data")
    }

    /// For the members that there are.
    pub fn said_by(&self, member: &str) -> Op {
        Op { verb: "say", id: member.into(), payload: self.encode() }
    }

    /// For those that join later too, until `id` is put again or closed.
    pub fn kept_as(&self, id: impl Into<String>) -> Op {
        Op { verb: "put", id: id.into(), payload: self.encode() }
    }
}

impl Op {
    pub fn close(id: String) -> Op {
        Op { verb: "say", id, payload: Vec::new() }
    }

    /// Unless it has called since its call with this serial.
    pub fn drop_member(member: &str, serial: u64) -> Op {
        Op { verb: "drop", id: member.into(), payload: serial.to_string().into() }
    }
}
