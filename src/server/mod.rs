//! Accepting connections, and draining them at shutdown.

mod connection;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use tokio_rustls::TlsAcceptor;

use crate::command::{Service, Session};
use crate::stats::Throttle;

const BACKLOG: u32 = 4096;
/// Beyond the database's `timeout`, for clients to read their last replies.
const DRAIN_GRACE: Duration = Duration::from_secs(5);
const HANDSHAKE: Duration = Duration::from_secs(10);
const AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(50);

pub fn listen(address: std::net::SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Serves until `shutdown`, and then answers the commands that have been received.
pub async fn serve(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    service: Arc<Service>,
    shutdown: impl Future<Output = ()>,
) {
    let (mut connections, accept_log) = (JoinSet::new(), Throttle::default());
    let mut shutdown = std::pin::pin!(shutdown);
    loop {
        tokio::select! {
            () = &mut shutdown => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = admit(stream, tls.as_ref(), &service, &mut connections),
                Err(error) => {
                    if accept_log.allows() {
                        tracing::warn!(%error, "cannot accept a connection");
                    }
                    sleep(AFTER_ACCEPT_ERROR).await;
                }
            },
        }
    }
    drop(listener);
    service.clients.list().iter().for_each(|client| client.dismiss());
    let drained = async { while connections.join_next().await.is_some() {} };
    if timeout(service.cache.timeout + DRAIN_GRACE, drained).await.is_err() {
        tracing::warn!(
            clients = connections.len(),
            "closed connections that had not read their replies"
        );
    }
}

fn admit(
    stream: TcpStream,
    tls: Option<&TlsAcceptor>,
    service: &Arc<Service>,
    connections: &mut JoinSet<()>,
) -> std::io::Result<()> {
    service.stats.connections.increment(1);
    if service.clients.count() >= service.limits.clients {
        service.stats.refused_connections.increment(1);
        // A new socket has room for one line, and nothing is kept of it.
        let mut stream = stream.into_std()?;
        std::io::Write::write_all(&mut stream, b"-ERR max number of clients reached\r\n")?;
        _ = std::io::Read::read(&mut stream, &mut [0; 4096]);
        return Ok(());
    }
    stream.set_nodelay(true)?;
    // A client that vanishes would otherwise hold its place for ever.
    let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(300));
    socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
    let client =
        service.clients.add(stream.peer_addr()?, stream.local_addr()?, service.cache.clock.now());
    let (session, service) = (Session::new(service.clone(), client), service.clone());
    match tls.cloned() {
        None => connections.spawn(connection::run(stream, session, service)),
        Some(tls) => connections.spawn(async move {
            if let Ok(Ok(stream)) = timeout(HANDSHAKE, tls.accept(stream)).await {
                connection::run(stream, session, service).await;
            }
        }),
    };
    Ok(())
}
