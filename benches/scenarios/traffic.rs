//! Clients that each wait for one reply at a time, all on one thread, and what they saw.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;

use crate::contestant::{Contestant, Pool, Route};
use crate::servers::ROWS;

const WATCH_PERIOD: Duration = Duration::from_millis(100);

/// Clients that share a supply of ids.
pub struct Crowd {
    route: Route,
    clients: usize,
    ids: RefCell<Box<dyn Iterator<Item = u32>>>,
    /// On average, between a reply and the next request.
    pause: Duration,
}

/// Times are in seconds.
#[derive(Clone, Copy)]
pub struct Request {
    pub crowd: usize,
    pub sent: f64,
    pub took: f64,
    pub has_failed: bool,
}

pub struct Glimpse {
    pub at: f64,
    pub info: String,
    pub resident_bytes: f64,
}

pub struct Record {
    pub began: Instant,
    pub requests: Vec<Request>,
    pub glimpses: Vec<Glimpse>,
}

pub fn random(ids: Range<u32>) -> impl Iterator<Item = u32> {
    std::iter::repeat_with(move || fastrand::u32(ids.clone()))
}

impl Crowd {
    pub fn new(route: Route, clients: usize, ids: impl Iterator<Item = u32> + 'static) -> Crowd {
        Crowd { route, clients, ids: RefCell::new(Box::new(ids)), pause: Duration::ZERO }
    }

    pub fn pausing(self, millis: u64) -> Crowd {
        Crowd { pause: Duration::from_millis(millis), ..self }
    }
}

impl Glimpse {
    /// After the first `name` that follows a line's start or a comma.
    pub fn number(&self, name: &str) -> f64 {
        let value = self
            .info
            .split(['\r', '\n', ','])
            .find_map(|it| it.strip_prefix(name)?.strip_prefix([':', '=']));
        value.map_or(0.0, |value| value.parse().unwrap())
    }
}

impl Contestant {
    pub fn run_for(&self, seconds: f64, crowds: &[Crowd]) -> Record {
        self.run(crowds, |glimpse| glimpse.at >= seconds)
    }

    /// Until `ends`, or the first crowd has no more ids.
    pub fn run(&self, crowds: &[Crowd], ends: impl Fn(&Glimpse) -> bool) -> Record {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let members = crowds.iter().enumerate().flat_map(|(number, it)| vec![number; it.clients]);
        let callers: Vec<_> = members.map(|it| (it, runtime.block_on(self.connect()))).collect();
        let (pool, is_over, began) = (&Pool::default(), &Cell::new(false), Instant::now());
        let (mut watcher, mut glimpses) = (runtime.block_on(self.connect()), Vec::new());
        let mut look = async || {
            let (info, resident_bytes) =
                (self.info(&mut watcher).await, self.server.memory_bytes("VmRSS"));
            glimpses.push(Glimpse { at: began.elapsed().as_secs_f64(), info, resident_bytes });
            is_over.set(is_over.get() || glimpses.last().is_some_and(&ends));
        };
        let client = async |(number, mut caller): (usize, _)| {
            let (Crowd { route, ids, pause, .. }, mut requests) = (&crowds[number], Vec::new());
            while !is_over.get() {
                if !pause.is_zero() {
                    sleep(pause.mul_f64(2.0 * fastrand::f64())).await;
                }
                let Some(id) = ids.borrow_mut().next() else { break };
                let sent = began.elapsed().as_secs_f64();
                let reply = self.get(&mut caller, pool, route, id).await;
                let (took, has_failed) = (began.elapsed().as_secs_f64() - sent, reply.is_err());
                let found =
                    reply.map(|body| body.map(|it| it.trim_end_matches('x').parse().unwrap()));
                assert!(
                    found.ok().is_none_or(|it| it == (id < ROWS).then_some(id)),
                    "a wrong value for {id}"
                );
                requests.push(Request { crowd: number, sent, took, has_failed });
            }
            is_over.set(is_over.get() || number == 0);
            requests
        };
        let requests = runtime.block_on(async {
            look().await;
            let clients = callers.into_iter().map(client).collect::<FuturesUnordered<_>>().concat();
            let watching = async {
                while !is_over.get() {
                    sleep(WATCH_PERIOD).await;
                    look().await;
                }
            };
            let (requests, ()) =
                tokio::join!(biased; tokio::task::unconstrained(clients), watching);
            look().await;
            requests
        });
        Record { began, requests, glimpses }
    }

    pub fn fill(&self, route: Route, ids: Range<u32>) {
        self.run(&[Crowd::new(route, 200, ids)], |_| false);
    }
}

impl Record {
    pub fn of(&self, crowd: usize, sent: Range<f64>) -> impl Iterator<Item = &Request> + Clone {
        self.requests.iter().filter(move |it| it.crowd == crowd && sent.contains(&it.sent))
    }

    pub fn last(&self) -> &Glimpse {
        self.glimpses.last().unwrap()
    }

    pub fn growth(&self, name: &str) -> f64 {
        self.last().number(name) - self.glimpses[0].number(name)
    }

    /// The most in any one second.
    pub fn peak_statements(&self) -> f64 {
        let from = |(index, first): (usize, &Glimpse)| {
            let within = self.glimpses[index..].iter().take_while(|it| it.at <= first.at + 1.05);
            within.last().unwrap().number("db_reads") - first.number("db_reads")
        };
        self.glimpses.iter().enumerate().map(from).fold(0.0, f64::max)
    }
}

pub const ALWAYS: Range<f64> = 0.0..f64::INFINITY;

pub fn percentile_ms<'r>(requests: impl Iterator<Item = &'r Request>, percent: usize) -> f64 {
    let mut times: Vec<f64> = requests.map(|it| it.took * 1e3).collect();
    times.sort_by(f64::total_cmp);
    times.get(times.len().saturating_sub(1) * percent / 100).copied().unwrap_or(f64::NAN)
}
