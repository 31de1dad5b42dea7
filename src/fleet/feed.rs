//! What the member that follows the change feed tells the others, and what they ask of it.

use std::time::Duration;

use tokio::sync::watch;

use super::message::{Ask, Message};
use super::outbox::Item;
use super::routes::portable;
use super::{Duty, Fleet};
use crate::clock::Moment;
use crate::key::{RouteId, Scope};

const ABSTENTION: Duration = Duration::from_millis(300);

impl Fleet {
    pub fn duty(&self) -> watch::Receiver<Duty> {
        self.duty.subscribe()
    }

    /// The next leader's gap stands in for what is lost with this membership.
    fn send_as_leader(&self, item: impl FnOnce(&super::View) -> Item) {
        let Duty::Lead(membership) = *self.duty.borrow() else { return };
        let mut state = self.state.lock();
        let item = Item { membership: Some(membership), ..item(&state.view) };
        self.send(&mut state, item);
    }

    /// For a change that is visible. Call it before lowering its fence here.
    pub fn pass_on(&self, scopes: &[Scope]) {
        let item = self.eviction(portable(&self.router, scopes), false);
        self.send_as_leader(|_| item);
    }

    pub fn beat(&self, proven: Moment, covered: &[RouteId], fed: &[RouteId], lost: &[RouteId]) {
        let [covered, fed, lost] =
            [covered, fed, lost].map(|routes| routes.iter().map(|it| it.0).collect());
        self.send_as_leader(|view| {
            let beat = Message::Beat {
                config: self.config,
                proven_ms: view.to_redis_ms(proven),
                covered,
                fed,
                lost,
            };
            Item::new(beat.kept_as("beat"), Vec::new())
        });
    }

    pub fn say_there_is_no_feed(&self) {
        self.send_as_leader(|_| Item::new(Message::NoFeed.kept_as("beat"), Vec::new()));
    }

    pub fn ask(&self, ask: Ask) {
        let mut state = self.state.lock();
        let item = Item::new(Message::Ask(ask).said_by(&self.member), Vec::new());
        let membership = Some(state.view.membership);
        state.outbox.push_ahead(Item { membership, ..item });
        self.has_call.notify_one();
    }

    pub fn answer(&self, asks: Vec<Ask>) {
        self.send_as_leader(|_| Item::new(Message::Answer(asks).said_by(&self.member), Vec::new()));
    }

    /// Lets another member lead, though this one goes on following. Returns whether one with the
    /// same routes may take over from it.
    pub fn resign(&self) -> bool {
        let mut state = self.state.lock();
        (state.may_lead, state.heard) = (false, u64::MAX);
        self.has_call.notify_one();
        state.view.leader == self.member
            && !state.view.peers.is_empty()
            && !state.view.is_mixed(self.config)
    }

    /// Gives the others a moment in which to take the lead.
    pub fn step_back(&self) {
        let mut state = self.state.lock();
        if !state.view.peers.is_empty() {
            (state.abstains_until, state.heard) = (self.clock.now().after(ABSTENTION), u64::MAX);
            self.has_call.notify_one();
        }
    }

    /// Whether this member has taken over from one that is still there, with the same routes.
    pub fn has_predecessor(&self) -> bool {
        let view = &self.state.lock().view;
        view.peers.contains_key(&view.predecessor) && !view.is_mixed(self.config)
    }
}
