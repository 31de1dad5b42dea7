//! One Redis server, and the connections to it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::dial::Dialer;
use super::link::Link;
use super::{Request, Response, Variant};
use crate::config::Address;
use crate::error::Result;
use crate::resp::Protocol;

pub struct Node {
    pub(super) address: Address,
    pub(super) dialer: Arc<Dialer>,
    /// Set when it is no longer a master, which ends every connection to it.
    pub(super) retired: Arc<SetOnce<()>>,
    shared: Mutex<Vec<(Variant, Link)>>,
}

/// A connection that one client has to itself. It is opened when it is first used.
#[derive(Clone, Default)]
pub struct Own(Arc<Mutex<Option<OwnLink>>>);

struct OwnLink {
    link: Link,
    address: Address,
    variant: Variant,
}

#[derive(Clone)]
pub enum Via {
    Shared,
    Own(Own),
    /// That very connection and no new one, since it holds a WATCH.
    Pinned(Own),
}

impl Own {
    pub(super) fn address(&self) -> Option<Address> {
        self.0.lock().as_ref().map(|own| own.address.clone())
    }

    /// Redis ends a blocked command when its connection closes.
    pub fn hang_up(&self) {
        *self.0.lock() = None;
    }
}

impl Node {
    pub(super) fn new(address: Address, dialer: Arc<Dialer>) -> Arc<Node> {
        Arc::new(Node { address, dialer, retired: Arc::default(), shared: Mutex::default() })
    }

    pub(super) fn retire(&self) {
        _ = self.retired.set(());
    }

    pub fn send(
        &self,
        via: &Via,
        variant: Variant,
        request: Request,
    ) -> impl Future<Output = Response> + use<> {
        let (Via::Own(own) | Via::Pinned(own)) = via else {
            let mut shared = self.shared.lock();
            let open = shared.iter().position(|it| it.0 == variant && !it.1.is_closed());
            let index = open.unwrap_or_else(|| {
                shared.retain(|(_, link)| !link.is_closed());
                shared.push((variant, Link::open(self, variant)));
                shared.len() - 1
            });
            return Link::send(Some(&shared[index].1), request);
        };
        let mut own = own.0.lock();
        own.take_if(|own| own.link.is_closed() || own.address != self.address);
        if own.is_none() && matches!(via, Via::Own(_)) {
            *own = Some(OwnLink {
                link: Link::open(self, variant),
                address: self.address.clone(),
                variant,
            });
        }
        let before =
            own.as_mut().map_or(variant, |own| std::mem::replace(&mut own.variant, variant));
        let link = own.as_ref().map(|own| &own.link);
        if variant != before {
            drop(Link::send(link, Request::default().after(variant.switch(before))));
        }
        Link::send(link, request)
    }

    /// One command of Forebay's own. The reply is RESP2, and no error.
    pub async fn ask(&self, db: usize, words: &[impl AsRef<[u8]>]) -> Result<Vec<u8>> {
        let variant = Variant { db, protocol: Protocol::Resp2 };
        let response = self.send(&Via::Shared, variant, Request::of(None, words)).await;
        response.last().ok()?;
        Ok(response.bytes)
    }
}
