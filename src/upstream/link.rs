//! One connection to Redis, run by a task that writes whatever is queued and hands replies back in
//! order. It never waits for a client, so a slow one delays no other. When it fails it is finished.

use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

use super::dial::{Incoming, Stream};
use super::{Node, Request, Response, Variant};
use crate::error::Error;

/// None of these has a word that makes a client resend a write.
pub const NOT_SENT: Error = Error::fixed("ERR Redis cannot be reached; the command was not run");
pub const IN_DOUBT: Error =
    Error::fixed("ERR the outcome of this command is unknown: Redis did not answer it");
const TOO_LARGE: Error =
    Error::fixed("ERR the command ran, but the replies of its pipeline came to over 512 MiB");

const MAX_RESPONSE_BYTES: usize = 512 << 20;
const WRITE_BYTES: usize = 256 << 10;
/// The connection is looked at this many times in `timeout`.
const CHECKS: u32 = 4;

type Job = (Request, oneshot::Sender<Response>);

/// Its queue is bounded by what each client may have in flight. Once it is dropped, Redis sees the
/// connection close, and may still answer what it has.
pub struct Link(mpsc::UnboundedSender<Job>);

struct Waiter {
    hidden: usize,
    replies: usize,
    is_blocking: bool,
    response: Response,
    answer: oneshot::Sender<Response>,
}

#[derive(Default)]
struct Traffic {
    outgoing: Vec<u8>,
    written: usize,
    waiters: VecDeque<Waiter>,
    incoming: Incoming,
    /// Where an unwanted reply goes.
    sink: Vec<u8>,
    /// It has become a replica. A new connection may find the new master under the same name.
    is_demoted: bool,
}

impl Link {
    pub fn open(node: &Node, variant: Variant) -> Link {
        let (jobs, mut queue) = mpsc::unbounded_channel::<Job>();
        let (address, dialer, retired) =
            (node.address.clone(), node.dialer.clone(), Arc::clone(&node.retired));
        tokio::spawn(async move {
            let mut traffic = Traffic::default();
            let work = async {
                if let Some(stream) = dialer.dial(&address, variant).await
                    && let Err(error) = traffic.run(stream, &mut queue, dialer.timeout).await
                    && !traffic.waiters.is_empty()
                {
                    dialer.report(&address, &error);
                }
            };
            tokio::select! {
                () = work => {}
                _ = retired.wait() => {}
            }
            queue.close();
            for Waiter { mut response, replies, answer, .. } in traffic.waiters {
                response.fill(replies, &IN_DOUBT);
                _ = answer.send(response);
            }
            // Dropping the queue tells the senders of the rest that they were not sent.
            while queue.recv().await.is_some() {}
        });
        Link(jobs)
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// With no link, the request fails as one that was not sent.
    pub fn send(link: Option<&Link>, request: Request) -> impl Future<Output = Response> + use<> {
        let (replies, (answer, answered)) = (request.commands - request.hidden, oneshot::channel());
        _ = link.map(|link| link.0.send((request, answer)));
        answered
            .map(move |response| response.unwrap_or_else(|_| Response::failed(replies, &NOT_SENT)))
    }
}

/// Writes some of `bytes`, or with none left, whatever TLS holds back.
async fn write_some(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<usize> {
    if bytes.is_empty() { writer.flush().await.map(|()| 0) } else { writer.write(bytes).await }
}

impl Traffic {
    async fn run(
        &mut self,
        stream: Box<dyn Stream>,
        queue: &mut mpsc::UnboundedReceiver<Job>,
        timeout: std::time::Duration,
    ) -> io::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let (mut check, mut silent_checks) = (pin!(tokio::time::sleep(timeout / CHECKS)), 0);
        let (mut is_open, mut is_flushed, mut is_shut) = (true, true, false);
        while is_open || !self.waiters.is_empty() {
            if !is_open && is_flushed && !std::mem::replace(&mut is_shut, true) {
                writer.shutdown().await?;
            }
            tokio::select! {
                biased;
                // First, so that nothing is sent on a connection that Redis has closed.
                filled = self.incoming.fill(&mut reader) => {
                    filled?;
                    silent_checks = 0;
                    self.deliver()?;
                    is_open &= !self.is_demoted;
                }
                written = write_some(&mut writer, &self.outgoing[self.written..]), if !is_flushed => {
                    is_flushed = self.written == self.outgoing.len();
                    self.mark_written(written?);
                }
                job = queue.recv(), if is_open && is_flushed && !self.is_switching() => {
                    (is_open, is_flushed) = (job.is_some(), job.is_none());
                    job.into_iter().for_each(|job| self.accept(job));
                    // Other clients' commands are moments away, and can share the write.
                    if self.waiters.len() > 1 {
                        tokio::task::yield_now().await;
                    }
                    while self.outgoing.len() < WRITE_BYTES && !self.is_switching() && let Ok(job) = queue.try_recv() {
                        self.accept(job);
                    }
                }
                () = &mut check => {
                    check.as_mut().reset(tokio::time::Instant::now() + timeout / CHECKS);
                    let is_due = self.waiters.front().is_some_and(|it| !it.is_blocking || !is_open);
                    silent_checks = if is_due { silent_checks + 1 } else { 0 };
                    if silent_checks > CHECKS {
                        return Err(io::Error::new(io::ErrorKind::TimedOut, "it was silent for `timeout`"));
                    }
                }
            }
        }
        Ok(())
    }

    /// If a change of database or protocol failed, what followed it would run in the wrong one.
    fn is_switching(&self) -> bool {
        self.waiters.back().is_some_and(|it| it.replies == 0)
    }

    fn accept(&mut self, (request, answer): Job) {
        let Request { bytes, commands, hidden, is_blocking, .. } = request;
        self.outgoing.extend_from_slice(&bytes);
        let (replies, response) = (commands - hidden, Response::default());
        self.waiters.push_back(Waiter { hidden, replies, is_blocking, response, answer });
    }

    fn mark_written(&mut self, bytes: usize) {
        self.written += bytes;
        if self.written == self.outgoing.len() {
            self.written = 0;
            self.outgoing.clear();
            self.outgoing.shrink_to(WRITE_BYTES);
        }
    }

    fn deliver(&mut self) -> io::Result<()> {
        while !self.incoming.is_empty() {
            let waiter =
                self.waiters.front_mut().ok_or_else(|| io::Error::other("it spoke out of turn"))?;
            let response = &mut waiter.response;
            let is_unwanted = waiter.hidden > 0
                || response.ends.last().is_some_and(|&end| end > MAX_RESPONSE_BYTES);
            self.sink.clear();
            if !self.incoming.take(if is_unwanted {
                &mut self.sink
            } else {
                &mut response.bytes
            })? {
                break;
            }
            match (waiter.hidden, is_unwanted) {
                (1.., _) if self.sink.starts_with(b"-") => {
                    return Err(io::Error::other(String::from_utf8_lossy(
                        self.sink.trim_ascii_end(),
                    )));
                }
                (1.., _) => waiter.hidden -= 1,
                (0, true) => response.fill(response.ends.len() + 1, &TOO_LARGE),
                (0, false) => {
                    let start = response.ends.last().copied().unwrap_or_default();
                    self.is_demoted |= response.bytes[start..].starts_with(b"-READONLY ");
                    response.ends.push(response.bytes.len());
                }
            }
            // Replies of one pipeline tend to be alike.
            if response.ends.len() == 1 {
                response
                    .bytes
                    .reserve((response.bytes.len() * (waiter.replies - 1)).min(WRITE_BYTES));
            }
            if let Some(done) = self
                .waiters
                .pop_front_if(|it| it.hidden == 0 && it.response.ends.len() == it.replies)
            {
                _ = done.answer.send(done.response);
            }
        }
        Ok(())
    }
}
