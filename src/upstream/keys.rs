//! Listing and deleting keys a few at a time, so that Redis goes on serving its other clients.

use std::sync::Arc;

use super::{Node, Request, Upstream, Variant, Via};
use crate::error::{Error, Result};
use crate::resp::Raw;

const MAX_SCAN_COUNT: usize = 10_000;

impl Node {
    /// One step of SCAN. `filters` are those of MATCH and TYPE.
    pub async fn scan(
        &self,
        db: usize,
        cursor: u64,
        count: usize,
        filters: [Option<&[u8]>; 2],
    ) -> Result<(u64, Vec<Vec<u8>>)> {
        let (cursor, count) = (cursor.to_string(), count.min(MAX_SCAN_COUNT).to_string());
        let mut words = ["SCAN", &cursor, "COUNT", &count].map(str::as_bytes).to_vec();
        for (name, value) in ["MATCH", "TYPE"].into_iter().zip(filters) {
            words.extend(value.into_iter().flat_map(|value| [name.as_bytes(), value]));
        }
        let reply = self.ask(db, &words).await?;
        let keys = Raw(&reply).item(1).items().filter_map(|key| key.bytes().map(Into::into));
        let next = Raw(&reply).item(0).text().parse();
        Ok((next.map_err(|_| Error::request("Redis gave an invalid cursor"))?, keys.collect()))
    }
}

impl Upstream {
    /// Returns each key's outcome.
    pub async fn unlink(self: &Arc<Self>, db: usize, keys: &[impl AsRef<[u8]>]) -> Vec<Result<()>> {
        let mut request = Request::default();
        for key in keys.iter().map(AsRef::as_ref) {
            request.add(self.slot(key), [b"UNLINK", key]);
        }
        if request.is_empty() {
            return Vec::new();
        }
        let response = self.route(Via::Shared, Variant { db, ..Variant::default() }, request).await;
        response.replies().map(|reply| reply.ok().map(drop)).collect()
    }

    /// Deletes the keys on `node` that match `pattern` and that `picks` picks.
    pub async fn unlink_matching(
        self: &Arc<Self>,
        node: &Node,
        db: usize,
        pattern: Option<&[u8]>,
        picks: impl Fn(&[u8]) -> bool,
    ) -> Result<()> {
        let mut cursor = Some(0);
        while let Some(at) = cursor {
            let (next, mut keys) = node.scan(db, at, usize::MAX, [pattern, None]).await?;
            keys.retain(|key| picks(key));
            self.unlink(db, &keys).await.into_iter().collect::<Result<()>>()?;
            cursor = Some(next).filter(|&next| next != 0);
        }
        Ok(())
    }
}
