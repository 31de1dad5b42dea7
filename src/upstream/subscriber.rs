//! One client's subscriptions, on a connection of their own.
//!
//! It speaks RESP3 whatever the client does, so that messages can be told from replies. It is read
//! only as fast as the client reads, which leaves a slow subscriber to Redis's own limits.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::dial::Incoming;
use super::{Node, Request, Variant};
use crate::resp::Protocol;

const BUFFERED_FRAMES: usize = 32;

pub struct Subscriber {
    commands: mpsc::Sender<Request>,
    events: mpsc::Receiver<Event>,
}

pub enum Event {
    /// A message, a confirmation or an error.
    Frame(Vec<u8>),
    /// The last command has had all its confirmations.
    Done,
    Closed,
}

impl Subscriber {
    pub fn open(node: Arc<Node>) -> Subscriber {
        let ((commands, queue), (report, events)) =
            (mpsc::channel(1), mpsc::channel(BUFFERED_FRAMES));
        tokio::spawn(async move {
            tokio::select! {
                Err(error) = relay(&node, queue, &report) => node.dialer.report(&node.address, &error),
                _ = node.retired.wait() => {}
                () = report.closed() => {}
            }
        });
        Subscriber { commands, events }
    }

    /// Wait for [`Event::Done`] before the next.
    pub fn send(&self, mut command: Request) {
        // How many confirmations a command gets depends on what is subscribed, so this marks their end.
        command.add(None, ["PING"]);
        _ = self.commands.try_send(command);
    }

    pub fn poll(&mut self, cx: &mut Context) -> Poll<Event> {
        self.events.poll_recv(cx).map(|event| event.unwrap_or(Event::Closed))
    }
}

async fn relay(
    node: &Node,
    mut queue: mpsc::Receiver<Request>,
    report: &mpsc::Sender<Event>,
) -> io::Result<()> {
    let stream =
        node.dialer.dial(&node.address, Variant { db: 0, protocol: Protocol::Resp3 }).await;
    let mut stream = stream.ok_or(io::ErrorKind::NotConnected)?;
    let (mut incoming, mut frame) = (Incoming::default(), Vec::new());
    // While a command is under way: when it is overdue, and whether it has had an error.
    let mut awaited: Option<(Instant, bool)> = None;
    loop {
        while incoming.take(&mut frame)? {
            let frame = std::mem::take(&mut frame);
            let is_error = frame.starts_with(b"-");
            // A busy server refuses the PING as well.
            let is_done = frame == b"+PONG\r\n"
                || is_error && awaited.is_some_and(|(_, has_failed)| has_failed);
            awaited =
                awaited.filter(|_| !is_done).map(|(due, has_failed)| (due, has_failed || is_error));
            _ = report.send(if is_done { Event::Done } else { Event::Frame(frame) }).await;
        }
        tokio::select! {
            biased;
            Some(command) = queue.recv() => {
                stream.write_all(&command.bytes).await?;
                stream.flush().await?;
                awaited = Some((Instant::now() + node.dialer.timeout, false));
            }
            filled = incoming.fill(&mut stream) => filled?,
            () = sleep_until(awaited.map_or_else(Instant::now, |(due, _)| due)), if awaited.is_some() => {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}
