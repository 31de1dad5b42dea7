//! Where a write raises its fences.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;

use crate::error::Result;
use crate::fence::{Fences, Owner};
use crate::fleet::Fleet;
use crate::key::Scope;
use crate::sql::TransactionId;

#[async_trait]
pub trait Fencing: Send + Sync {
    /// Returns once nobody serves `scopes` from a cache. After an error the write is rolled back,
    /// and then lowered like any other.
    async fn raise(
        &self,
        owner: Owner,
        transaction: &TransactionId,
        scopes: &[Scope],
        until: Instant,
    ) -> Result<()>;

    /// Call only when the transaction is known to have ended. Returns what was fenced.
    fn lower(&self, owner: Owner) -> Vec<Scope>;
}

/// A proxy with no peers.
pub struct Alone(pub Arc<Fences>);

#[async_trait]
impl Fencing for Alone {
    async fn raise(
        &self,
        owner: Owner,
        _: &TransactionId,
        scopes: &[Scope],
        _: Instant,
    ) -> Result<()> {
        self.0.raise(owner, scopes);
        Ok(())
    }

    fn lower(&self, owner: Owner) -> Vec<Scope> {
        self.0.lower(owner)
    }
}

#[async_trait]
impl Fencing for Fleet {
    async fn raise(
        &self,
        owner: Owner,
        transaction: &TransactionId,
        scopes: &[Scope],
        until: Instant,
    ) -> Result<()> {
        Fleet::raise(self, owner, transaction, scopes, until).await
    }

    fn lower(&self, owner: Owner) -> Vec<Scope> {
        Fleet::lower(self, owner)
    }
}
