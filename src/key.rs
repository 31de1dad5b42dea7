//! Routed keys, and the sets of them that a write can affect.

use std::hash::{BuildHasherDefault, Hasher};

/// A route's position in the configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RouteId(pub u16);

impl RouteId {
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A randomly seeded hash that all equal spellings of a key share.
pub type Identity = u64;

/// Where a key stands among entries, fences and filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub route: RouteId,
    pub identity: Identity,
    /// Only the database knows which other spellings equal this one.
    pub irregular: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    pub place: Place,
    /// As the client spelled it.
    pub text: smallvec::SmallVec<[u8; 32]>,
}

/// What a fence covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scope {
    Key(Place),
    /// All irregular keys of a route.
    Irregular(RouteId),
    Route(RouteId),
}

/// For maps keyed by [`Identity`], which is a hash already.
pub type ByIdentity = BuildHasherDefault<IdentityHasher>;

#[derive(Default)]
pub struct IdentityHasher(u64);

impl Hasher for IdentityHasher {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, _: &[u8]) {
        unreachable!("an identity is hashed as one u64");
    }

    fn write_u64(&mut self, identity: u64) {
        self.0 = identity;
    }
}
