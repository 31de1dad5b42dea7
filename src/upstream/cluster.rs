//! Redis Cluster: the map of slots, and redirects. Clients never see MOVED or ASK.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::link::NOT_SENT;
use super::{Node, Request, Response, Topology, Upstream, Variant, Via};
use crate::config::Address;
use crate::error::{Error, Result};
use crate::resp::Raw;

pub const POLL_PERIOD: Duration = Duration::from_secs(1);
const SLOTS: usize = 16384;
/// After this many redirects in a row, the next ones wait for the cluster to settle.
const PROMPT_ROUNDS: usize = 3;
const PAUSE: Duration = Duration::from_millis(10);

const UNSETTLED: Error = Error::fixed("ERR the key's slot is being moved; the command was not run");

/// Commands that stay together, until they have their replies.
struct Unit {
    slot: Option<u16>,
    request: Request,
    /// A script can return an error that is spelled as a redirect. So it is sent as a transaction,
    /// whose results come nested.
    is_script: bool,
    /// Where an ASK sent it.
    asked_at: Option<Arc<Node>>,
    response: Option<Response>,
}

impl Unit {
    fn new((slot, mut request): (Option<u16>, Request)) -> Unit {
        let name = Raw(&request.bytes).item(0).text();
        let starts_with =
            |it: &str| name.get(..it.len()).is_some_and(|name| name.eq_ignore_ascii_case(it));
        let is_script = request.commands == 1 && (starts_with("eval") || starts_with("fcall"));
        if is_script {
            let script = std::mem::replace(&mut request, Request::of(None, ["MULTI"]));
            request.append(&script);
            request.add(None, ["EXEC"]);
        }
        Unit { slot, request, is_script, asked_at: None, response: None }
    }
}

/// Takes the replies to MULTI, a script and EXEC.
fn script_reply(response: &Response) -> Raw<'_> {
    match (response.replies().nth(1).unwrap_or_default(), response.last()) {
        (refused, _) if refused.0 != b"+QUEUED\r\n" => refused,
        (_, failed) if failed.error_line().is_some() => failed,
        (_, results) => results.item(0),
    }
}

impl Upstream {
    pub(super) async fn ask_cluster(&self) -> Result<()> {
        let mut candidates: Vec<_> =
            self.topology.read().known.iter().map(|(_, node)| node.clone()).collect();
        candidates.extend(self.seeds.iter().cloned());
        fastrand::shuffle(&mut candidates);
        let mut failure = Error::request("no node of the cluster answers, or none has slots");
        for node in candidates {
            match timeout(POLL_PERIOD, node.ask(0, &["CLUSTER", "NODES"])).await {
                Ok(Ok(reply)) if self.adopt(&node, Raw(&reply).text()) => return Ok(()),
                Ok(Err(error)) => failure = error,
                _ => {}
            }
        }
        Err(failure)
    }

    /// Takes CLUSTER NODES, which unlike CLUSTER SLOTS lists a node that is yet to get its first slot.
    fn adopt(&self, source: &Node, listing: &str) -> bool {
        let mut old = self.topology.write();
        let mut new = Topology { slots: vec![None; SLOTS], ..Topology::default() };
        for line in listing.lines() {
            let words: Vec<_> = line.split(' ').collect();
            let Some((names, ranges)) =
                words.get(1).and_then(|it| names(it, source)).zip(words.get(8..))
            else {
                continue;
            };
            let kept = old.named(&names[0]).filter(|node| node.address == names[0]);
            let node = kept.unwrap_or_else(|| Node::new(names[0].clone(), self.dialer.clone()));
            for (first, last) in
                ranges.iter().map(|range| range.split_once('-').unwrap_or((range, range)))
            {
                let range = first.parse::<usize>().ok().zip(last.parse::<usize>().ok());
                range
                    .and_then(|(first, last)| new.slots.get_mut(first..=last))
                    .unwrap_or_default()
                    .fill(Some(node.clone()));
            }
            new.known.extend(names.into_iter().map(|name| (name, node.clone())));
        }
        for owner in new.slots.iter().flatten() {
            if !new.masters.iter().rev().any(|master| Arc::ptr_eq(master, owner)) {
                new.masters.push(owner.clone());
            }
        }
        let is_usable = !new.masters.is_empty();
        if is_usable {
            *old = new;
        }
        is_usable
    }

    pub(super) async fn send_to_cluster(
        self: Arc<Self>,
        via: Via,
        variant: Variant,
        request: Request,
    ) -> Response {
        let mut units: Vec<Unit> = request.into_units().into_iter().map(Unit::new).collect();
        let mut give_up_at = None;
        for round in 1.. {
            let sent: Vec<_> = {
                // One map for the whole round, or a later command on a key could get to its new owner first.
                let topology = self.topology.read();
                let open = units.iter_mut().filter(|unit| unit.response.is_none());
                open.map(|unit| (topology.send(&via, variant, unit), unit)).collect()
            };
            for (response, unit) in sent {
                unit.response =
                    Some(response.await).filter(|response| !self.redirects(unit, response));
            }
            if units.iter().all(|unit| unit.response.is_some()) || matches!(via, Via::Pinned(_)) {
                break;
            }
            if Instant::now() > *give_up_at.get_or_insert(Instant::now() + self.dialer.timeout) {
                break;
            }
            if round >= PROMPT_ROUNDS {
                sleep(PAUSE).await;
            }
        }
        let mut all = Response::default();
        for Unit { response, request, is_script, .. } in units {
            let error = if matches!(via, Via::Pinned(_)) { NOT_SENT } else { UNSETTLED };
            let response = response.unwrap_or_else(|| Response::failed(request.commands, &error));
            match is_script {
                true => all.push(script_reply(&response)),
                false => response.replies().for_each(|it| all.push(it)),
            }
        }
        all
    }

    /// Whether the unit did not run and must go again. In a transaction, a redirect for any of its
    /// commands aborts them all.
    fn redirects(&self, unit: &mut Unit, response: &Response) -> bool {
        let Some(line) = response.replies().find_map(Raw::error_line) else { return false };
        let line = String::from_utf8_lossy(line);
        let (is_ask, target) = match line.split(' ').collect::<Vec<_>>()[..] {
            ["TRYAGAIN", "Multiple", "keys", ..] => return true,
            [code @ ("MOVED" | "ASK"), slot, target] if slot.parse().ok() == unit.slot => {
                (code == "ASK", target)
            }
            _ => {
                if line == NOT_SENT.line() || line.starts_with("CLUSTERDOWN") {
                    self.suspicion.notify_one();
                }
                return false;
            }
        };
        // A module can return any error, so we go only to nodes that the cluster itself lists.
        let (target, mut topology) = (Address::parse(target, 0), self.topology.write());
        let node = target.and_then(|target| topology.named(&target));
        if !is_ask || node.is_none() {
            self.suspicion.notify_one();
        }
        match (is_ask, unit.slot) {
            (false, Some(slot)) if node.is_some() => topology.slots[usize::from(slot)] = node,
            _ => unit.asked_at = node,
        }
        true
    }
}

impl Topology {
    fn send(
        &self,
        via: &Via,
        variant: Variant,
        unit: &mut Unit,
    ) -> impl Future<Output = Response> + use<> {
        // A WATCH may have been sent on by an ASK, and its EXEC must follow it.
        let pinned = if let Via::Pinned(own) = via {
            own.address().and_then(|it| self.named(&it))
        } else {
            None
        };
        match unit.asked_at.take().or(pinned) {
            Some(node) => {
                node.send(via, variant, unit.request.clone().after(Request::of(None, ["ASKING"])))
            }
            None => self.master(unit.slot).send(via, variant, unit.request.clone()),
        }
    }

    fn named(&self, address: &Address) -> Option<Arc<Node>> {
        self.known.iter().find(|(name, _)| name == address).map(|(_, node)| node.clone())
    }
}

/// From `ip:port@bus,hostname`. A certificate names the host, so that comes first.
fn names(field: &str, source: &Node) -> Option<Vec<Address>> {
    let mut address =
        Address::parse(field.split('@').next()?, 0).filter(|address| address.port != 0)?;
    if address.host.is_empty() {
        address.host.clone_from(&source.address.host);
    }
    let host = field.split(',').nth(1).filter(|host| !host.is_empty() && !host.contains('='));
    Some(
        host.map(|host| Address { host: host.into(), port: address.port })
            .into_iter()
            .chain([address])
            .collect(),
    )
}
